"""`/metrics`: the state of the engine at the scrape, beside the request metrics, all labelled with the model's name."""

import time
from collections.abc import Iterator
from typing import Any, get_args

from prometheus_client import ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from draftlane.engine.engine import AdapterLoad
from draftlane.gateway.admission import Admission
from draftlane.gateway.learning_metrics import of_learning
from draftlane.replicas.candidate import Verdict

# From the rows of the status: the metric's name, the row's key, its divisor, and the meaning.
_OF_REPLICAS = {
    "target": [
        ("attached", "attached", 1, "1 while the target answers."),
        ("lanes", "lanes", 1, "This gateway's lanes on the target."),
        ("pass_price_seconds", "pass_ms", 1000, "The price of a one-row pass."),
    ],
    "drafter": [
        ("attached", "attached", 1, "1 while the drafter answers and is compatible."),
        ("in_use", "in_use", 1, "1 if the last round bought a hold from the drafter."),
        ("lanes", "lanes", 1, "This gateway's lanes on the drafter."),
        ("hold_price_seconds", "hold_ms", 1000, "The price of a hold of four drafts for one lane."),
    ],
}


def _of_canary(canary: dict[str, Any]) -> Iterator[Metric]:
    yield GaugeMetricFamily("draftlane_canary_share_ratio", "The canary's share of new lanes.", canary["share"])
    for name, key, meaning in (
        ("lanes", "lanes", "Lanes that have been compared."),
        ("acceptance_ratio", "acceptance", "The share accepted among drafts that followed right ones."),
        ("time_saved_ratio", "time_saved", "The share of plain decoding's time saved if all lanes had this drafter."),
    ):
        family = GaugeMetricFamily(f"draftlane_canary_{name}", meaning, labels=["drafter"])
        for side in ("current", "canary"):
            if canary[side][key] is not None:
                family.add_metric([side], canary[side][key])
        yield family


def _of_candidate(candidate: dict[str, Any]) -> Metric:
    family = GaugeMetricFamily(
        "draftlane_candidate_verdict", "1 for the declared candidate's verdict.", labels=["verdict"]
    )
    for verdict in get_args(Verdict):
        family.add_metric([verdict], verdict == candidate["verdict"])
    return family


def _of_adapters(load: AdapterLoad) -> Metric:
    """Its value is the time, as in vLLM, by which routers find the latest of its series."""
    labels = "max_lora", "running_lora_adapters", "waiting_lora_adapters"
    family = GaugeMetricFamily("vllm:lora_requests_info", "The adapters that have requests.", labels=labels)
    family.add_metric([str(load.room), ",".join(load.running), ",".join(load.waiting)], time.time())
    return family


class GatewayCollector(Collector):
    def __init__(self, admission: Admission, *, names_scopes: bool) -> None:
        self._names_scopes = names_scopes
        self._admission = admission
        self._process = ProcessCollector(registry=None)

    def collect(self) -> Iterator[Metric]:
        metrics = self._admission.metrics
        families = dict[str, Metric]()
        current = self._admission.engine.models or [""]
        sources = [
            *((model, self._of_model(model)) for model in current),
            *((model, metrics.by_model[model].registry.collect()) for model in sorted({*current, *metrics.by_model})),
            (metrics.default_model, self._of_gateway()),
        ]
        for model, source in sources:
            for family in source:
                samples = (sample for sample in family.samples if not sample.name.endswith("_created"))
                family.samples = [sample._replace(labels={"model_name": model} | sample.labels) for sample in samples]
                if (known := families.setdefault(family.name, family)) is not family:
                    known.samples += family.samples
        yield from families.values()
        yield from self._process.collect()

    def _of_gateway(self) -> Iterator[Metric]:
        admission = self._admission
        yield CounterMetricFamily("draftlane_drafter_swaps", "Swaps by command.", admission.engine.num_swaps)
        memory = GaugeMetricFamily("draftlane_memory_usage_ratio", "How full a pool is, 0 to 1.", labels=["pool"])
        for name, pool in (("bodies", admission.bodies), ("requests", admission.requests)):
            memory.add_metric([name], pool.used_bytes / pool.limit_bytes)
        yield memory
        if learning := admission.engine.learning_status(lambda scope: True):
            yield from of_learning(learning, names_scopes=self._names_scopes)

    def _of_model(self, model: str) -> Iterator[Metric]:
        admission = self._admission
        engine = self._admission.engine
        load = engine.load(model)
        totals = engine.totals(model)
        pages = load.total_pages
        free = load.free_pages
        only = model if engine.models[1:] else None  # a request need not name a lone model
        for name, meaning, value in (
            ("vllm:num_requests_running", "Requests that are in passes.", admission.running(only)),
            ("vllm:num_requests_waiting", "Requests that wait for a target, pages or rows.", admission.waiting(only)),
            ("draftlane_requests_paused", "Requests that wait for their client to read.", admission.paused(only)),
            ("vllm:kv_cache_usage_perc", "The share of all targets' pages in use.", (pages - free) / max(1, pages)),
            ("draftlane_ready", "1 while a target takes new lanes.", load.is_ready),
        ):
            yield GaugeMetricFamily(name, meaning, value)
        for name, meaning, value in (
            ("vllm:spec_decode_num_drafts", "Windows that held drafts.", totals.drafted_windows),
            ("vllm:spec_decode_num_draft_tokens", "Drafts verified, copies included.", totals.drafted),
            ("vllm:spec_decode_num_accepted_tokens", "Drafts accepted.", totals.accepted),
            ("vllm:num_preemptions", "Lanes that gave up their pages to others.", totals.preemptions),
            ("draftlane_rounds", "Target passes.", totals.rounds),
            ("draftlane_passes_run_ahead", "Passes that the target made unasked.", totals.passes_run_ahead),
            ("draftlane_holds_offered", "Holds that had rows reserved.", totals.holds_offered),
            ("draftlane_holds_kept", "Holds that were bought.", totals.holds_kept),
            ("draftlane_failovers", "Lanes moved off a target that was lost or draining.", totals.failovers),
        ):
            yield CounterMetricFamily(name, meaning, value)
        if load.page_tokens:
            labels = "block_size", "num_gpu_blocks"
            cache = GaugeMetricFamily("vllm:cache_config_info", "The size and number of all pages.", labels=labels)
            cache.add_metric([str(load.page_tokens), str(pages)], 1)
            yield cache
        if adapters := engine.adapter_load(model):
            yield _of_adapters(adapters)
        network = CounterMetricFamily(
            "draftlane_network_seconds", "Time that calls spent outside the service.", labels=["role"]
        )
        network.add_metric(["target"], totals.target_network_ms / 1000)
        network.add_metric(["drafter"], totals.drafter_network_ms / 1000)
        yield network
        saved = GaugeMetricFamily(
            "draftlane_hold_saved_seconds", "Time saved by all holds so far. It can fall.", labels=["kind"]
        )
        saved.add_metric(["predicted"], totals.predicted_saving_ms / 1000)
        saved.add_metric(["actual"], totals.actual_saving_ms / 1000)
        yield saved
        yield from self._of_replicas(model)

    def _of_replicas(self, model: str) -> Iterator[Metric]:
        status = self._admission.engine.status(model)
        for role, metrics in _OF_REPLICAS.items():
            for name, key, divisor, meaning in metrics:
                family = GaugeMetricFamily(f"draftlane_{role}_{name}", meaning, labels=["address"])
                for row in status[f"{role}s"]:
                    if row.get(key) is not None:
                        family.add_metric([row["address"]], row[key] / divisor)
                yield family
        if status["canary"]:
            yield from _of_canary(status["canary"])
        yield from map(_of_candidate, status["candidates"])
