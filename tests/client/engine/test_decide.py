import asyncio
import json
import math
import time
from itertools import pairwise

import pytest

from draftlane import DraftlaneError, InvalidRequestError, Question
from draftlane.cli.inputs.questions import read_questions
from tests.support.cluster import connect, content, eventually, requests_for, together, undisturbed
from tests.support.command import run
from tests.support.models import save_scripted_model

CONTEXT = "A context that is longer than a pass. " * 3
QUESTIONS = [Question(f"Question {n}{'?' * n}", ["yes", "yet", "no", "not at all", str(n)]) for n in range(12)]


async def test_candidates_are_scored_in_full_and_abstentions_say_why(cluster, tmp_path):
    table = {" ": {"a": 0.6, "b": 0.3, "c": 0.1}, "a": {"x": 0.75, "y": 0.25}, "?": {" ": 1}}
    model = save_scripted_model(tmp_path, {ord(k): {ord(t): p for t, p in v.items()} for k, v in table.items()})
    questions = [Question("?", each) for each in (["ax", "ay", "b"], ["a", "ax"], ["ay", "c"], ["c"])]
    async with connect(cluster.target(model)) as coordinator:
        clear, nested, close, unlikely = await coordinator.decide("", questions, raw=True, threshold=0.5, min_mass=0.2)
        (strict,) = await coordinator.decide("", questions[2:3], raw=True, threshold=0.7)
    assert [math.exp(each.logprob) for each in clear.candidates] == pytest.approx([0.45, 0.15, 0.3], abs=1e-3)
    assert [each.probability for each in nested.candidates] == pytest.approx([0.25, 0.75], abs=1e-3)
    assert [each.mass for each in (clear, nested, close)] == pytest.approx([0.9, 0.6, 0.25], abs=1e-3)
    assert [each.choice for each in (nested, close, unlikely, strict)] == ["ax", "ay", None, None]
    assert ("hold 0.1" in unlikely.reason, "has 0.6" in strict.reason, close.reason) == (True, True, None)


@pytest.mark.parametrize("limits", [{"max_rows": 16}, {"cache_bytes": 110_000}, {"prefix_cache": False}], ids=str)
async def test_packing_limits_and_other_streams_change_no_bit(cluster, tiny, limits):
    roomy = cluster.target(tiny)
    target = cluster.target(tiny, **limits)
    requests = requests_for(2)
    async with connect(roomy) as coordinator:
        alone = [(await coordinator.decide(CONTEXT, [each], cache_salt=each.text))[0] for each in QUESTIONS]
    async with connect(target) as coordinator:
        *decisions, replies = await asyncio.gather(
            *(coordinator.decide(CONTEXT, QUESTIONS) for _ in range(2)), together(coordinator, requests)
        )
    assert decisions == [alone, alone]
    assert list(map(content, replies)) == await undisturbed(roomy, requests)
    await eventually(lambda: target.is_empty)


async def test_its_passes_take_turns_with_the_streams_and_are_no_longer_than_a_prompts(cluster, tiny):
    target = cluster.target(tiny)
    passes = []
    stage = target.model.runner.stage

    def noted(spans):
        passes.append(sum(len(span.tokens) for span in spans))
        time.sleep(0.004 * passes[-1])
        return stage(spans)

    target.model.runner.stage = noted
    async with connect(target, depth=0) as coordinator:
        stream = asyncio.create_task(coordinator.generate(requests_for(1, max_tokens=480)[0]))
        await eventually(lambda: len(passes) > 5)
        passes.clear()
        await asyncio.gather(*(coordinator.decide(CONTEXT, QUESTIONS[:2], cache_salt=salt) for salt in "abc"))
        assert stream.cancel()
    assert max(passes) <= 64 < len(CONTEXT)
    assert all(1 in pair for pair in pairwise(passes))


async def test_it_goes_to_another_replica_and_refuses_what_cannot_fit(cluster, tiny):
    targets = [cluster.target(tiny, max_rows=64), cluster.target(tiny, max_rows=64)]
    async with connect(targets) as coordinator:
        expected = await coordinator.decide(CONTEXT, QUESTIONS)
        targets[0].kill()
        assert await coordinator.decide(CONTEXT, QUESTIONS) == expected
        for context, questions, cause in (
            (CONTEXT * 5, QUESTIONS, "context length is 512"),
            ("", [Question("?", ["x" * 65])], "a pass 64 rows"),
            ("", [], "number of questions"),
        ):
            with pytest.raises(InvalidRequestError, match=cause):
                await coordinator.decide(context, questions)


@pytest.mark.parametrize(
    ("candidates", "cause"),
    [('"ab"', "a list"), ("[]", "number of"), ('["a", "a"]', "twice"), ('["a", " "]', "blank"), ("[true]", "texts")],
)
def test_a_bad_question_is_named_by_its_line(tmp_path, candidates, cause):
    (path := tmp_path / "q").write_text(
        "".join(f'{{"question": "?", "candidates": {c}}}\n' for c in ("[1]", candidates))
    )
    with pytest.raises(DraftlaneError, match=f"line 2: .*{cause}"):
        read_questions(path)


def test_the_command(cluster, tiny, tmp_path):
    rows = [{"question": "Colour\x1b[2J?", "candidates": ["red", "blue", 7]}]
    (questions := tmp_path / "q.json").write_text(json.dumps(rows, indent=1), "utf-8-sig", newline="\r\n")
    (context := tmp_path / "c.txt").write_text("One.\nTwo.\n", "utf-8-sig", newline="\r\n")
    command = "decide", questions, "--target", cluster.target(tiny).address, "--threshold=0", "--min-mass=0"
    (decision,) = json.loads(run(*command, "--context-file", context, "--json").stdout)["decisions"]
    text = run(*command, "--context", "One.\nTwo.").stdout
    assert f"mass {decision['mass']:.3g}; choice: {decision['choice']}" in text
    assert "\x1b" not in text
    run(*command).assert_clean_failure("--context")
    context.write_text("\n", "utf-8-sig")
    run(*command, "--context-file", context).assert_clean_failure("c.txt is empty")
