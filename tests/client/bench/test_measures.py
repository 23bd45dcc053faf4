import math

import pytest
from scipy import stats

from draftlane.bench.run import Load, Run
from draftlane.bench.summary import failures, ratio_interval, summarise
from draftlane.bench.workloads import Workload

LOAD = Load(Workload("w", []), 0.0, 2, 10, 10)


def round_record(time, tokens, lanes=2, prompt_rows=0, hold_ms=None, decisions=()):
    def call(ms):
        return ms and {"actual_ms": ms, "predicted_ms": None, "network_ms": 5}

    counts = {"tokens": tokens, "lanes": lanes, "prompt_rows": prompt_rows, "drafted": 4, "accepted": tokens - lanes}
    choices = [{"offered": offered, "kept": kept} for offered, kept in decisions]
    return {**counts, "time": time, "pricing_ms": 0, "step": call(50), "hold": call(hold_ms), "decisions": choices}


def run_of(*records, replies=None):
    run = Run(LOAD, replies=replies or {})
    for record in records:
        run.count(record)
    return run


def test_only_full_width_counts_but_catch_up_always_does():
    run = run_of(
        round_record(5.0, 2, prompt_rows=60, hold_ms=300, decisions=[(2, 2), (0, 0)]),
        round_record(5.1, 5, hold_ms=20, decisions=[(1, 0), (3, 1)]),
        round_record(5.2, 3, decisions=[(0, 0), (0, 0)]),
        round_record(9.0, 4, lanes=1),
    )
    cell = summarise([run], [run_of(round_record(0.25, 2))])
    assert (run.produced, cell["tokens_per_second"], cell["ratio_to_plain"]) == pytest.approx((14, 8 / 0.5, 2))
    assert (cell["acceptance"], cell["network_share"]) == pytest.approx((0.5, 15 / 500))
    assert (cell["holds_kept"], cell["holds_offered"], cell["budget_slots"]) == (2, 3, 4)


@pytest.mark.parametrize("rounds", [2, 3, 11, 12, 40])
def test_the_interval_is_students(rounds):
    logs = [math.sin(index) / 10 for index in range(rounds)]
    expected = stats.ttest_1samp(logs, 0).confidence_interval()
    assert ratio_interval([math.exp(log) for log in logs]) == pytest.approx(
        [math.exp(end) for end in expected], rel=1e-3
    )


def cell(rates, policy="priced", reply=(1, 2, 3)):
    runs = [run_of(round_record(2 / rate, 2), replies={0: list(reply)}) for rate in rates]
    plain = [run_of(round_record(2, 2), replies={0: [1, 2]}) for _ in rates]
    return {"arm": policy, "policy": policy, **summarise(runs, plain)}


def test_the_gate_fails_only_the_policy_under_test_and_only_beyond_noise():
    assert failures([cell([0.9, 0.91, 0.9])], "priced", 0.99)
    assert failures([cell([0.9])], "priced", 0.99)
    assert not failures([cell([0.8, 1.1, 0.9]), cell([0.5, 0.5], "fixed")], "priced", 0.99)


def test_a_token_mismatch_fails_any_arm_with_or_without_a_gate():
    (failure,) = failures([cell([2, 2], "fixed", reply=(1, 9))], "priced", None)
    assert "position 1" in failure
