"""The comparison's method, over engines that only claim a time."""

import pytest

from benchmarks.compare.contest import Contest
from benchmarks.compare.engine import Engine, EngineError, Outcome, Prompt
from benchmarks.compare.presentation import tables
from benchmarks.compare.summary import summarise

PROMPTS = [Prompt([], [number]) for number in range(4)]


def claiming(family, mode, rate, reply=lambda prompt, job: prompt.tokens, **options):
    async def run(setting, job):
        tokens = len(job.prompts) * job.tokens
        return Outcome(tokens / rate(setting, job), tokens, [reply(prompt, job) for prompt in job.prompts], {"v": "1"})

    return Engine(family, mode, run, **options)


async def held(engines, rounds=2, records=None):
    records = [] if records is None else records
    await Contest(engines, {"w": PROMPTS}, Prompt([], [9] * 9), [1, 4], 8, records, lambda _: None).hold(rounds)
    return records


OURS = claiming("Draftlane", "drafted", lambda *_: 30)


async def test_each_peer_gets_its_best_setting_at_each_width_and_is_measured_against_the_best():
    by_width = claiming(
        "a", "plain", lambda s, job: 10 + 5 * (s["for"] == job.streams), settings=[{"for": 1}, {"for": 4}]
    )
    by_depth = claiming(
        "transformers", "drafted", lambda s, job: 20 - abs(s["depth"] - 6), depths=[1, 2, 3, 4, 6, 8], max_streams=1
    )
    alone, wide = summarise(await held([OURS, by_width, by_depth]))["cells"][:2]
    assert alone["settings"] == {
        "Draftlane, drafted": {},
        "a, plain": {"for": 1},
        "transformers, drafted": {"depth": 6},
    }
    assert wide["settings"] == {"Draftlane, drafted": {}, "a, plain": {"for": 4}}
    assert [(c["over_best_peer"]["engine"], c["over_best_peer"]["ratio"]) for c in (alone, wide)] == [
        ("transformers, drafted", pytest.approx(1.5)),
        ("a, plain", pytest.approx(2)),
    ]
    assert wide["over_transformers"] is None


async def test_the_order_is_reversed_from_one_round_to_the_next():
    records = await held([OURS, claiming("a", "plain", lambda *_: 1)])
    cell = [r for r in records if (r["workload"], r["streams"], r["temperature"]) == ("w", 1, 0)]
    assert [record["family"] for record in cell] == ["Draftlane", "a", "a", "Draftlane"]
    assert cell[0]["prompts"] == cell[1]["prompts"] != cell[2]["prompts"]


async def test_changed_greedy_replies_are_counted():
    plain = claiming("a", "plain", lambda *_: 1, lambda p, job: [p.tokens, p is PROMPTS[0] and job.streams])
    drafted = claiming("a", "drafted", lambda *_: 1, lambda p, job: [p.tokens, p is PROMPTS[0] and 1])
    assert summarise(await held([plain, drafted]))["changed_replies"] == {
        "a, plain": {"with_width": [1, 4], "with_drafting": [0, 0]},
        "a, drafted": {"with_width": [0, 4], "with_drafting": [1, 8]},
    }


async def test_a_peer_that_will_not_run_is_in_the_table_with_its_reason_as_text():
    def refuse(*_):
        raise EngineError("no | <b>such</b>\nmodule")

    summary = summarise(await held([OURS, claiming("a", "plain", refuse, settings=[{"x": 1}, {"x": 2}])]))
    assert r"| a, plain |  |  |  | no \| \<b>such\</b>?module |" in tables(summary, [OURS.name, "a, plain"])


async def test_a_resumed_contest_makes_only_the_runs_that_it_lacks():
    whole = await held([OURS])
    resumed = await held([claiming("Draftlane", "drafted", lambda *_: 10)], records=whole[:5])
    assert [round(r["tokens"] / r["seconds"]) for r in resumed] == [30] * 5 + [10] * (len(whole) - 5)


async def test_a_trial_may_be_stopped_once_it_is_hopeless_and_a_timed_run_never():
    limits = []

    def rate(setting, job):
        limits.append(job.limit)
        return setting["rate"]

    records = await held([claiming("a", "plain", rate, settings=[{"rate": 5}, {"rate": 10}, {"rate": 8}])])
    assert limits[:3] == pytest.approx([0, 1 / 5 / 0.6, 1 / 10 / 0.6])
    assert {limit for limit, record in zip(limits, records, strict=True) if record["round"] is not None} == {0}


async def test_the_search_for_a_depth_starts_from_the_last_width():
    records = await held([claiming("a", "drafted", lambda s, _: 20 - s["depth"], depths=[1, 2, 3, 4])])
    trials = [(record["streams"], record["setting"]["depth"]) for record in records if record["round"] is None]
    assert trials == [(1, 3), (1, 2), (1, 1), (4, 1), (4, 2)]
