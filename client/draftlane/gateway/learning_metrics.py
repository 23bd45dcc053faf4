"""The metrics of learning. `/metrics` needs no key, so they name scopes only if the operator allows that."""

import statistics
from collections.abc import Iterator
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from draftlane_proto.scopes import FIRST_HEAD_NAME

# From the scopes in the status: the metric's name, the scope's key, and the meaning.
_MEANS = (
    ("acceptance_ratio", "acceptance", "The share accepted among drafts that followed right ones."),
    ("tokens_per_round", "tokens_a_round", "Tokens a round."),
    ("time_saved_ratio", "time_saved", "The share of plain decoding's time saved."),
)
_SUMS = (
    ("promotions", "promotions", "Versions that have been promoted."),
    ("rollbacks", "rollbacks", "Versions that have been rolled back."),
)


def of_learning(learning: dict[str, Any], *, names_scopes: bool) -> Iterator[Metric]:
    yield GaugeMetricFamily("draftlane_learner_attached", "1 while the learner answers.", learning["attached"])
    samples = CounterMetricFamily("draftlane_learner_samples", "Samples that were collected.", labels=["outcome"])
    for outcome in ("sent", "dropped"):
        samples.add_metric([outcome], learning[f"samples_{outcome}"])
    yield samples

    scopes = learning["scopes"]
    groups = {(each["name"],): [each] for each in scopes} if names_scopes else {(): scopes}
    labels = ["scope"] * names_scopes
    for name, key, meaning in _MEANS:
        gauge = GaugeMetricFamily(f"draftlane_scope_{name}", meaning, labels=labels)
        for label, group in groups.items():
            if values := [each[key] for each in group if each[key] is not None]:
                gauge.add_metric(label, statistics.fmean(values))
        yield gauge
    for name, key, meaning in _SUMS:
        counter = CounterMetricFamily(f"draftlane_scope_{name}", meaning, labels=labels)
        for label, group in groups.items():
            counter.add_metric(label, sum(each[key] for each in group))
        yield counter
    learnt = GaugeMetricFamily(
        "draftlane_scope_learnt_version",
        "Scopes that draft with a learnt version.",
        labels=["scope", "version"] * names_scopes,
    )
    for label, group in groups.items():
        version = [group[0]["version"][:12]] if names_scopes else []
        learnt.add_metric([*label, *version], sum(each["version"] != FIRST_HEAD_NAME for each in group))
    yield learnt
