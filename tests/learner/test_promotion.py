"""The rules that promote, roll back and rest. The full simulation is `benchmarks.simulated_promotions`."""

import json
import random
import shutil

import pytest

from benchmarks.simulated_promotions import Traffic, new_scope, promotes_any, try_candidate
from draftlane_learner.online import scope as rules
from draftlane_learner.online.contest import FALSE_PROMOTION_CHANCE, chance_for_trial
from draftlane_learner.online.memory import Samples, is_held_out, trim
from draftlane_learner.online.pace import Pace
from draftlane_learner.online.scope import Record, Scope
from draftlane_learner.online.store import Store, lock_store
from draftlane_learner.training.replay import Replayed, clear_gain
from draftlane_proto.errors import DraftlaneError, InvalidRequestError
from tests.support.learning import sample_of


def promoted(count):
    scope = new_scope()
    traffic = Traffic(random.Random(0))
    for _ in range(count):
        assert try_candidate(scope, traffic, 1.5)
    return scope, traffic


def test_the_chances_of_all_trials_sum_to_the_bound():
    assert 0.999 * FALSE_PROMOTION_CHANCE < sum(map(chance_for_trial, range(1, 10_000))) < FALSE_PROMOTION_CHANCE


def test_candidates_that_are_no_better_are_not_promoted_unless_the_odds_are_lowered(monkeypatch):
    assert sum(promotes_any(seed, 10, most_lanes=150) for seed in range(20)) <= 1
    monkeypatch.setattr(rules, "chance_for_trial", lambda number: 0.5)
    assert sum(promotes_any(seed, 10, most_lanes=150) for seed in range(20)) > 10


def test_one_that_is_a_tenth_better_is_promoted_even_after_fifty_trials():
    assert sum(bool(try_candidate(new_scope(50), Traffic(random.Random(seed)), 1.1)) for seed in range(20)) >= 18


def test_a_worse_one_is_rejected_early():
    scope = new_scope()
    assert not try_candidate(scope, Traffic(random.Random(0)), 0.8, most_lanes=200)
    assert (scope.record.digests, scope.record.history[-1].kind) == ([], "rejected")


def test_a_version_that_falls_below_the_first_head_is_rolled_back_however_well_it_once_did():
    scope, traffic = promoted(2)
    version = scope.record.version
    assert not any(scope.observe(traffic.lane(version, "", 0.8)) for _ in range(3000))
    assert any(scope.observe(traffic.lane(version, "", 1.2)) for _ in range(400))
    assert (scope.record.version, scope.record.rollbacks, version in scope.record.digests) == ("", 1, False)


def test_the_oldest_versions_are_pruned_and_commands_move_among_the_rest():
    scope, traffic = promoted(6)
    assert scope.record.digests == [f"candidate {number}" for number in (2, 3, 4, 5)]
    scope.roll_back()
    assert scope.record.version == "candidate 4"
    with pytest.raises(InvalidRequestError, match="must be one of first, candidate 2"):
        scope.pin("cand")
    scope.pin("candidate 2")
    assert not scope.takes_candidates
    assert not any(scope.observe(traffic.lane("candidate 2", "", 2)) for _ in range(400))
    scope.unpin()
    scope.roll_back()
    assert (scope.record.version, scope.record.digests) == ("", ["candidate 3", "candidate 4"])
    with pytest.raises(InvalidRequestError, match="already has the first head"):
        scope.roll_back()


def test_a_restart_keeps_the_record_and_counts_an_open_trial_again(tmp_path):
    scope, _ = promoted(1)
    scope.nominate("later")
    store = Store(tmp_path, "a" * 64)
    for digest in ("candidate 0", "later", "rejected"):
        store.write_version("simulated", digest, b"")
    store.save(scope.record)
    assert list(store.records()) == [scope.record]
    assert sorted(path.stem for path in tmp_path.rglob("*.safetensors")) == ["candidate 0", "later"]
    assert list(Store(tmp_path, "b" * 64).records()) == []
    assert Scope(next(store.records()), kept_versions=4, clock=float).record.trials == 3


def test_a_stored_record_still_opens_whole(stored, tmp_path):
    store = Store(tmp_path, "a" * 64)
    store.save(Record("team"))
    shutil.copy(stored / "scope-1.json", next(tmp_path.rglob("scope.json")))
    assert [each.as_json() for each in store.records()] == [json.loads((stored / "scope-1.json").read_text())["scope"]]


@pytest.mark.parametrize(("key", "value"), [("name", None), ("trials", "n/a"), ("history", [{}])])
def test_a_damaged_record_is_refused_by_the_name_of_its_key(key, value, tmp_path):
    store = Store(tmp_path, "a" * 64)
    store.save(Record("team"))
    content = json.loads((path := next(tmp_path.rglob("scope.json"))).read_text())
    content["scope"][key] = value
    path.write_text(json.dumps(content))
    with pytest.raises(DraftlaneError, match=rf"scope\.json: scope\.{key}"):
        list(store.records())


def test_a_scope_of_any_name_stays_within_the_store_which_has_one_owner(tmp_path):
    lock_store(folder := tmp_path / "store")
    with pytest.raises(DraftlaneError, match="another learner"):
        lock_store(folder)
    store = Store(folder, "a" * 64)
    for name in ("..", "team", "Team"):
        store.save(Record(name))
    assert store.forget("..")
    assert ({each.name for each in store.records()}, list(tmp_path.iterdir())) == ({"team", "Team"}, [folder])


def test_a_gain_counts_only_if_the_replies_agree_on_it():
    before = [Replayed(rounds=100)] * 8
    assert clear_gain(before, [Replayed(rounds=79), Replayed(rounds=81)] * 4) == 1.25
    assert clear_gain(before, [Replayed(rounds=20), *[Replayed(rounds=100)] * 7]) == 1


def test_it_rests_ever_longer_while_it_gains_nothing_and_wakes_when_the_traffic_changes():
    pace = Pace(100)
    sessions = []
    for tokens in range(0, 10_000, 50):
        if pace.is_due(tokens, 2.0):
            sessions.append(tokens)
            pace.note_start(tokens, 2.0)
            pace.note_gain(1.1, against="")
    assert (sessions, pace.is_resting) == ([100, 200, 400, 800, 1600, 3200, 6400], True)
    assert (pace.is_due(6500, 1.9), pace.is_due(6500, 1.7)) == (False, True)


def test_samples_stay_within_their_memory_and_the_largest_scope_loses_its_oldest():
    large, small = Samples(), Samples()
    samples = [sample_of([index, 1, 2, 3], bytes(3000), 1) for index in range(200)]
    small.add(samples[0])
    for sample in samples:
        large.add(sample)
        trim([large, small], 100_000)
    assert (large.size_bytes + small.size_bytes <= 100_000, small.num_tokens) == (True, 2)
    assert samples[-1] in [*large.for_training, *large.held_out]
    assert (set(map(is_held_out, large.held_out)), set(map(is_held_out, large.for_training))) == ({True}, {False})
