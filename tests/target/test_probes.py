"""Each probe passes on a sound model, and fails on the fault that it looks for."""

import json
from dataclasses import replace

import pytest
import torch

from draftlane_runtime.cache.prefix_cache import PrefixCache
from draftlane_runtime.runner import ModelRunner
from draftlane_runtime.sampler import Sampler
from draftlane_target.probes import sampler
from draftlane_target.probes.runner import run_probe
from tests.support.command import run
from tests.support.models import SMOL, save_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(save_model(tmp_path_factory.mktemp("long"), max_position_embeddings=2048))


@pytest.fixture(autouse=True)
def few_sampler_cases(monkeypatch):
    monkeypatch.setattr(sampler, "ROWS", (4,))
    monkeypatch.setattr("logging.disable", lambda level: None)


@pytest.mark.parametrize("name", ["margin", "sampler", "prefix", pytest.param("tree", marks=pytest.mark.slow)])
def test_it_passes(model, name):
    found = run_probe(name, SMOL if name == "tree" else model, 1, device="cpu")
    assert found.failure is None
    assert json.loads(json.dumps(found.as_json(), allow_nan=False)).get("max_abs_logit_delta", 0) == 0
    assert {len(row) for row in found.rows} == {len(found.headings)}


def test_margin_sees_a_neighbour_that_moves_a_logit(model, monkeypatch):
    forward = ModelRunner.forward
    monkeypatch.setattr(ModelRunner, "forward", lambda self, spans: forward(self, spans) + 1e-6 * len(spans))
    assert "moved a logit" in run_probe("margin", model, 1, device="cpu").failure


def test_prefix_sees_a_page_that_is_shared_wrongly(model, monkeypatch):
    find = PrefixCache.find

    def the_first_page_again(cache, salt, table, index, tokens):
        return table[0] if (page := find(cache, salt, table, index, tokens)) is not None and index == 1 else page

    monkeypatch.setattr(PrefixCache, "find", the_first_page_again)
    assert "Largest changes" in run_probe("prefix", model, 1, device="cpu").failure


@pytest.mark.slow
def test_tree_sees_a_branch_that_lacks_its_parents_rows(monkeypatch):
    stage = ModelRunner.stage

    def without_echoes(self, spans):
        return stage(self, [replace(span, extra_pages=None) for span in spans])

    monkeypatch.setattr(ModelRunner, "stage", without_echoes)
    assert "Largest changes" in run_probe("tree", SMOL, 1, device="cpu").failure


def test_sampler_sees_a_cut_in_the_wrong_place_and_a_hole(model, monkeypatch):
    settings = Sampler._settings
    monkeypatch.setattr(
        Sampler,
        "_settings",
        lambda self, lane: settings(self, replace(lane, sampling=replace(lane.sampling, top_p=0.94))),
    )
    assert "seed 0" in run_probe("sampler", model, 1, device="cpu").failure
    logits = torch.tensor([3.0, 2, 1, -9]).numpy()
    assert sampler._against_float64(logits, logits % 2 == 1)[2] == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", [SMOL, "openai-community/gpt2"])
def test_margin_is_exactly_zero_on_real_models(name):
    found = json.loads(run("probe", "margin", "--model", name, "--json").stdout)
    assert found["passed"]
    assert [each["draftlane"]["epsilon"] for each in found["prompts"]] == [0] * 12
