"""`draftlane train-head`, as a user runs it."""

import asyncio
import json
import re
import time

import pytest
import torch

from draftlane import Request
from draftlane.cli.inputs.prompts import read_workload
from draftlane.cli.training_run import TrainingRun
from draftlane.errors import DraftlaneError
from draftlane.request import fresh_salt
from draftlane_learner.offline.corpus import Corpus
from tests.support.cluster import connect, together
from tests.support.command import Command, run
from tests.support.families import family_settings
from tests.support.gateway import run_beside
from tests.support.learning import sample_of
from tests.support.models import edit_weights, save_model
from tests.support.mtp import save_with_mtp

TOKENS = 24


@pytest.fixture
def prompts(tmp_path):
    (path := tmp_path / "prompts.txt").write_text(
        "".join(f"A question that starts as all do: {n}\n" for n in range(48))
    )
    return path


def flags(model, prompts, out, *more):
    return (
        "train-head",
        f"--target-model={model}",
        f"--prompts={prompts}",
        f"--out={out}",
        f"--max-tokens={TOKENS}",
        *more,
    )


def calmed(model):
    """A random model's next token depends on all before it, in a way that no few replies can teach."""

    def calm(tensors):
        for name in filter(re.compile(r"(?!mtp\.).*\.(o_proj|out_proj|down_proj|c_proj|w2)").match, tensors):
            tensors[name] /= 100

    edit_weights(model, calm)
    return model


async def served(target, head, out):
    """Returns the tokens a round and the acceptance, on the prompts that were kept back."""
    kept_back = read_workload(out / "work/kept-back.jsonl").conversations
    async with connect(target, head) as coordinator:
        replies = await together(
            coordinator, [Request(each, max_tokens=TOKENS, cache_salt=fresh_salt()) for each in kept_back]
        )
    accepted = sum(each.accepted for each in replies)
    tokens_a_round = sum(len(each.token_ids) - 1 for each in replies) / sum(each.rounds - 1 for each in replies)
    return tokens_a_round, accepted / (accepted + sum(each.rejected for each in replies))


@pytest.mark.slow
async def test_it_trains_a_head_that_is_served_as_it_reports(cluster, prompts, tmp_path):
    tiny = calmed(save_model(tmp_path / "model"))
    target = cluster.target(tiny)
    out = tmp_path / "head"
    done = await run_beside(*flags(tiny, prompts, out, f"--target={target.address}", "--replies=2", "--json"))
    assert done.code == 0, done.stderr
    report = json.loads(done.stdout)
    assert report.items() <= json.loads((out / "training.json").read_text()).items()
    assert report["tokens_a_round"] > report["first_tokens_a_round"] + 0.1
    assert (report["kept_back_replies"], 45 < report["replies"] <= 90, "training: step" in done.stderr) == (
        3,
        True,
        True,
    )
    head = cluster.head(out, tiny, quantize="auto", cpu_arithmetic="fastest")
    tokens_a_round, acceptance = await served(target, head, out)
    assert tokens_a_round == pytest.approx(report["tokens_a_round"], abs=0.1)
    assert acceptance == pytest.approx(report["acceptance"], abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", "lfm2", "gpt2"])
async def test_it_starts_its_own_target_of_experts_or_of_a_hybrid(family, cluster, prompts, tmp_path):
    settings = {"family": family} if family == "gpt2" else family_settings(family)
    model = calmed(save_model(tmp_path / "model", **settings))
    done = await run_beside(*flags(model, prompts, out := tmp_path / "head", "--replies=1"))
    assert (done.code, done.processes()) == (0, []), done.stderr
    assert f"--drafter-model {out}" in done.stdout
    assert (await served(cluster.target(model), cluster.head(out, model), out))[0] > 1.1


@pytest.mark.slow
@pytest.mark.parametrize("start", ["mtp", "eagle3"])
async def test_it_goes_on_from_an_mtp_layer_or_a_head(start, cluster, heads, prompts, tmp_path):
    model = calmed(
        save_with_mtp(tmp_path / "model", "qwen3_5_moe") if start == "mtp" else save_model(tmp_path / "model")
    )
    target = cluster.target(model)
    more = f"--target={target.address}", f"--from={heads.get(start, model)}", "--replies=2", "--json"
    done = await run_beside(*flags(model, prompts, out := tmp_path / "head", *more))
    assert done.code == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["tokens_a_round"] > report["first_tokens_a_round"] + 0.3
    head = cluster.head(out, out if start == "mtp" else model, quantize="auto", cpu_arithmetic="fastest")
    assert (await served(target, head, out))[1] == pytest.approx(report["acceptance"], abs=0.02)


@pytest.mark.slow
async def test_it_resumes_after_a_kill_in_either_phase(cluster, tiny, prompts, tmp_path):
    target = cluster.target(tiny)
    out = tmp_path / "head"
    arguments = flags(tiny, prompts, out, f"--target={target.address}", "--streams=2", "--replies=8", "--json")

    async def kill_when(condition):
        command = Command(*arguments)
        while not condition():
            assert command.process.poll() is None, command.finish().stderr
            await asyncio.sleep(0.01)
        command.process.kill()
        command.finish()
        return {path: path.stat().st_mtime_ns for path in out.glob("work/replies/*.sample")}

    def steps():
        return json.loads(path.read_text())["steps"] if (path := out / "training.json").exists() else 0

    early = await kill_when(lambda: len(list(out.glob("work/replies/*.sample"))) > 10)
    later = await kill_when(steps)
    assert early.items() < later.items()
    saved = torch.load(out / "work/checkpoint.pt")[0]["steps"]
    target.kill()  # which has nothing more to write
    done = await run_beside(*arguments)
    assert done.code == 0, done.stderr
    assert (json.loads(done.stdout)["steps"] > saved, f"step {saved + 1}," in done.stderr) == (True, True)
    run(*arguments, "--layers=2").assert_clean_failure("another --layers", "--out")


@pytest.mark.slow
async def test_it_ends_with_a_head_when_its_time_is_up(cluster, tiny, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("".join(f"question {n}\n" for n in range(100_000)))
    done = await run_beside(
        *flags(tiny, prompts, tmp_path / "head", f"--target={cluster.target(tiny).address}", "--max-minutes=1")
    )
    assert done.code == 0, done.stderr
    assert 0 < json.loads((tmp_path / "head/training.json").read_text())["replies"] < 50_000


def test_bad_input_is_refused_before_anything_is_written(tiny, prompts, tmp_path):
    (one := tmp_path / "one.txt").write_text("a\na\n")
    run(*flags(tiny, one, tmp_path / "head")).assert_clean_failure("two different prompts")
    before = sorted(tiny.iterdir())
    run(*flags(tiny, prompts, tiny)).assert_clean_failure("is not empty")
    assert (sorted(tiny.iterdir()), (tmp_path / "head").exists()) == (before, False)


@pytest.mark.parametrize("seconds", [None, "n/a", float("nan")])
def test_a_run_keeps_the_time_that_it_has_spent_and_refuses_a_damaged_count(seconds, tmp_path):
    TrainingRun(tmp_path, {"--from": None}, 600, time.monotonic() - 100).save()
    content = json.loads((path := tmp_path / "run.json").read_text())
    assert TrainingRun(tmp_path, {"--from": None}, 600, 0).deadline == 600 - content["spent"]["seconds"] <= 500
    content["spent"]["seconds"] = seconds
    path.write_text(json.dumps(content))
    with pytest.raises(DraftlaneError, match=r"run\.json: spent\.seconds"):
        TrainingRun(tmp_path, {"--from": None}, 600, 0)


def test_a_reply_gets_the_taps_of_a_shared_prefix_from_the_replies_that_have_them(tmp_path):
    def features(tokens):
        return b"".join(bytes([sum(tokens[: end + 1]), end]) for end in range(len(tokens) - 1))

    texts = {"a": ([1, 2, 3, 4, 5, 6, 7], 4), "b": ([1, 2, 3, 4, 9, 9, 9], 2), "c": ([1, 2, 8, 8, 8, 8, 8], 0)}
    texts["d"] = [7, 7, 3, 4, 5, 6, 7], 2
    corpus = Corpus(tmp_path, 2)
    for name, (tokens, first) in texts.items():
        corpus.write(name, sample_of(tokens, features(tokens)[2 * first :], 5, first))
    assert [name for name, _ in corpus.scan()] == list(texts)
    for name in "abc":
        assert (corpus.read(name).first, corpus.read(name).features) == (0, features(texts[name][0]))
    assert corpus.read("d").first == 2
