"""Each probe passes on a sound model, and fails on the fault that it looks for."""

import json
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from draftlane_proto.errors import DraftlaneError
from draftlane_runtime.cache.prefix_cache import PrefixCache
from draftlane_runtime.runner import ModelRunner
from draftlane_runtime.sampler import Sampler
from draftlane_target.probes import sampler
from draftlane_target.probes.runner import run_probe
from draftlane_target.probes.texts import CONTEXT
from tests.support.command import run
from tests.support.models import SMOL, save_model
from tests.support.quantized import FORMATS, save_quantized

CPU = {"device": "cpu"}
TEXT = " ".join(map(str, range(300)))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(save_model(tmp_path_factory.mktemp("long"), max_position_embeddings=2048))


@pytest.fixture(autouse=True)
def few_sampler_cases(monkeypatch):
    monkeypatch.setattr(sampler, "ROWS", (4,))
    monkeypatch.setattr("logging.disable", lambda level: None)


@pytest.mark.parametrize("name", ["margin", "sampler", "prefix", pytest.param("tree", marks=pytest.mark.slow)])
def test_it_passes(model, name):
    found = run_probe(name, SMOL if name == "tree" else model, CPU, repeats=1)
    assert found.failure is None
    assert json.loads(json.dumps(found.as_json(), allow_nan=False)).get("max_abs_logit_delta", 0) == 0
    assert {len(row) for row in found.rows} == {len(found.headings)}


def test_margin_sees_a_neighbour_that_moves_a_logit(model, monkeypatch):
    forward = ModelRunner.forward
    monkeypatch.setattr(ModelRunner, "forward", lambda self, spans: forward(self, spans) + 1e-6 * len(spans))
    assert "moved a logit" in run_probe("margin", model, CPU, repeats=1).failure


def test_prefix_sees_a_page_that_is_shared_wrongly(model, monkeypatch):
    find = PrefixCache.find

    def the_first_page_again(cache, salt, table, index, tokens):
        pages = [*table[:index], *find(cache, salt, table, index, tokens)]
        return [pages[0 if at == 1 else at] for at in range(index, len(pages))]

    monkeypatch.setattr(PrefixCache, "find", the_first_page_again)
    assert "Largest changes" in run_probe("prefix", model, CPU, repeats=1).failure


@pytest.mark.slow
def test_tree_sees_a_branch_that_lacks_its_parents_rows(monkeypatch):
    stage = ModelRunner.stage

    def without_echoes(self, spans):
        return stage(self, [replace(span, extra_pages=None) for span in spans])

    monkeypatch.setattr(ModelRunner, "stage", without_echoes)
    assert "Largest changes" in run_probe("tree", SMOL, CPU, repeats=1).failure


def test_sampler_sees_a_cut_in_the_wrong_place_and_a_hole(model, monkeypatch):
    settings = Sampler._settings
    monkeypatch.setattr(
        Sampler,
        "_settings",
        lambda self, lane: settings(self, replace(lane, sampling=replace(lane.sampling, top_p=0.94))),
    )
    assert "seed 0" in run_probe("sampler", model, CPU, repeats=1).failure
    logits = torch.tensor([3.0, 2, 1, -9]).numpy()
    assert sampler._against_float64(logits, logits % 2 == 1)[2] == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", [SMOL, "openai-community/gpt2"])
def test_margin_is_exactly_zero_on_real_models(name):
    found = json.loads(run("probe", "margin", "--model", name, "--json").stdout)
    assert found["passed"]
    assert [each["draftlane"]["epsilon"] for each in found["prompts"]] == [0] * 12


def quality(model, text=TEXT, reference=None, **options):
    return run_probe("quality", str(model), CPU | options, text=text, most_tokens=600, reference=reference).facts


def test_quality_gives_what_transformers_gives_for_two_models(tiny, similar):
    tokens = torch.tensor(list(TEXT[:200].encode()))
    theirs, ours = (
        AutoModelForCausalLM.from_pretrained(each, dtype=torch.float32)(tokens[None, :-1]).logits[0].log_softmax(1).data
        for each in (tiny, similar)
    )
    found = quality(similar, TEXT[:200], str(tiny), cpu_arithmetic="fp32", cache_dtype="fp32")
    expected = {
        "tokens": 199,
        "kl_divergence": torch.kl_div(ours, theirs, log_target=True).sum(1).mean().item(),
        "top_token_agreement": (ours.argmax(1) == theirs.argmax(1)).float().mean().item(),
        "perplexity": torch.nn.functional.nll_loss(ours, tokens[1:]).exp().item(),
        "reference_perplexity": torch.nn.functional.nll_loss(theirs, tokens[1:]).exp().item(),
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-3)


def test_quality_falls_with_each_narrowing(tiny):
    fp32, bf16, int8 = (quality(tiny, **each) for each in ({"cpu_arithmetic": "fp32"}, {}, {"quantize": "int8"}))
    assert 0 == fp32["kl_divergence"] < bf16["kl_divergence"] < int8["kl_divergence"] < 0.01
    assert (fp32["top_token_agreement"], int8["tokens"], int8["quantization"]) == (1, 599, "int8")


def test_a_published_format_is_probed_against_the_model_that_it_was_made_from(tmp_path):
    save_quantized(packed := tmp_path / "packed", "awq")
    with pytest.raises(DraftlaneError, match="--reference"):
        quality(packed)
    with pytest.raises(DraftlaneError, match="fewer than two tokens"):
        quality(packed, "")
    assert quality(packed, reference=str(save_model(tmp_path / "whole", **FORMATS["awq"][2])))["kl_divergence"] > 0
    assert run_probe("margin", str(packed), CPU, repeats=1).facts["max_abs_logit_delta"] == 0


@pytest.mark.slow
def test_int8_costs_a_real_model_little(tmp_path):
    (text := tmp_path / "text.txt").write_text(CONTEXT)
    found = json.loads(run("probe", "quality", f"--model={SMOL}", "--quantize=int8", f"--text={text}", "--json").stdout)
    assert 0 < found["kl_divergence"] < 0.015
    run("probe", "quality").assert_clean_failure("--text")
