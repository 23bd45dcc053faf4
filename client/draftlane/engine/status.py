"""What is attached, and whether drafting pays. The keys are public: see docs/operations.md."""

from collections import Counter
from typing import Any

from draftlane.engine.loop import EngineLoop
from draftlane.engine.router import Router
from draftlane.engine.trace import decisions_of
from draftlane.pricing.comparison import Standing
from draftlane.protocol import ServiceInfo
from draftlane.replicas.canary import Canary
from draftlane.replicas.candidate import CandidateTrial
from draftlane.replicas.drafter import DrafterReplica
from draftlane.rpc.discovery import Resolver

_PRICED_DEPTH = 4
_REASONS = {
    "copy": "prompt lookup gives better drafts at no cost",
    "hold does not pay": "drafting with it would cost more time than it saves",
    "rows do not pay": "at this load, verifying its drafts would cost more time than it saves",
    "no hold allowed": "too few of its drafts were accepted, or the requests have outgrown its context",
}


def describe(router: Router, model: str | None = None) -> dict[str, Any]:
    """Makes the status page.

    With a `model`, it leaves out the replicas and canaries that are known to be for another.
    """
    pool = router.drafters
    loops = [loop for loop in router.loops.values() if model in (None, loop.target.model)]
    groups = pool.groups_of(model) if model else pool.groups
    targets = [*map(_target, loops), *(_unused(address, str(error)) for address, error in router.unattached.items())]
    drafters = []
    for drafter in (drafter for group in groups for drafter in group):
        models = [each for each in pool.models_served_by(drafter) if model in (None, each)]
        if models or drafter.fault or not (model and loops):
            drafters.append(_drafter(drafter, models, router))
    targets += _without_addresses(router.names)
    for group in groups:
        if not any(group is trial.group for trial in pool.trials.values()):  # a candidate need not exist
            drafters += _without_addresses(group.names)
    shown = [each for each in router.models if model in (None, each)]
    canaries = [_canary(canary, each) for each in shown if (canary := pool.canary_of(each))]
    return {
        "ready": bool(router.open_loops),
        "paused": router.gate.is_shut,
        "policy": router.policy.kind,
        "depth": router.policy.max_depth,
        "targets": targets,
        "drafters": drafters,
        "adapters": [
            {"name": each.name, "parent": parent, "digest": each.digest}
            for each in router.adapters
            if model in (None, parent := router.adapters.parent_of(each))
        ],
        "canary": canaries[0] if canaries else None,
        "canaries": canaries,
        "candidates": [_candidate(pool.trials[each], each) for each in shown if each in pool.trials],
    }


def _candidate(trial: CandidateTrial, model: str) -> dict[str, Any]:
    found = None if trial.reason else trial.comparison
    return {
        "model": model,
        "drafters": list(trial.group.names.addresses),
        "share": trial.share,
        "verdict": trial.verdict,
        "reason": trial.reason,
        "ratio": found and found.ratio,
        "ratio_interval": found and found.interval,
    }


def _canary(canary: Canary, model: str) -> dict[str, Any]:
    def side(standing: Standing) -> dict[str, Any]:
        time_saved = standing.speed_up and 1 - 1 / standing.speed_up
        return {"lanes": standing.lanes, "acceptance": standing.acceptance, "time_saved": time_saved}

    found = canary.compare()
    replicas = list(canary.group)
    return {
        "model": model,
        "drafters": list(canary.group.names.addresses),
        "share": canary.share,
        "current": side(found.current),
        "canary": side(found.canary),
        "ratio": found.ratio,
        "ratio_interval": found.interval,
        "verdict": found.verdict,
        "too_slow": bool(replicas) and all(drafter.record_with(model).too_slow for drafter in replicas),
    }


def _unused(address: str, reason: str) -> dict[str, Any]:
    return {"address": address, "attached": False, "in_use": False, "reason": reason}


def _without_addresses(names: Resolver) -> list[dict[str, Any]]:
    return [_unused(name, "DNS gives no address for it") for name, found in names.addresses.items() if not found]


def _identity(info: ServiceInfo) -> dict[str, Any]:
    return {
        "model": info.model,
        "revision": info.revision,
        "quantization": info.quantization,
        "instance_id": info.instance_id,
        "hardware": info.hardware,
    }


def _target(loop: EngineLoop) -> dict[str, Any]:
    target = loop.target
    info = target.info
    if loop.fault:
        return _unused(target.address, str(loop.fault))
    return {
        "address": target.address,
        "attached": True,
        "in_use": not loop.refusal,
        "reason": loop.refusal,
        **_identity(info),
        "numerics_id": info.numerics_id,
        "inexact": info.inexact,
        "max_context": info.max_context,
        "lanes": len(loop.scheduler),
        "free_pages": target.state.free_pages,
        "total_pages": info.total_pages,
        "served_model_name": target.model,
        "max_model_len": info.max_model_len,
        "has_chat_template": info.has_chat_template,
        "chat_template_error": target.encoder.template.fault,
        "pass_ms": target.costs and target.costs.estimate(1),
    }


def _drafter(drafter: DrafterReplica, models: list[str], router: Router) -> dict[str, Any]:
    """Describes a drafter replica, with its counts summed over these models."""
    if drafter.fault or not drafter.info:
        return _unused(drafter.address, str(drafter.fault))
    reason = _why_unused(drafter, models, router)
    records = list(map(drafter.record_with, models))
    return {
        "address": drafter.address,
        "attached": True,
        "in_use": not reason,
        "reason": reason,
        **_identity(drafter.info),
        "serves": models,
        "lanes": sum(each.lane.model in models for each in drafter.assignments),
        "drafts_made": sum(record.drafts_made for record in records),
        "drafts_accepted": sum(record.drafts_accepted for record in records),
        "hold_ms": drafter.costs and drafter.costs.estimate(1, _PRICED_DEPTH),
    }


def _why_unused(drafter: DrafterReplica, models: list[str], router: Router) -> str | None:
    """Explains why the drafter got no hold in the last round of these models' targets. Returns None if it got one."""
    loops = [loop for loop in router.loops.values() if loop.scheduler and loop.target.model in models]
    whys = Counter(
        decision["why"]
        for loop in loops
        for lane, decision in zip(loop.speculator.last_plan.lanes, decisions_of(loop.speculator.last_plan), strict=True)
        if loop.speculator.drafter_of(lane) is drafter
    )
    if whys["held"] or whys["drafted ahead"]:
        return None
    trials = router.drafters.trials.values()
    if not models and any(trial.verdict in ("better", "worse") for trial in trials):
        return "it lost the trial between the drafter and its candidate"
    if not router.policy.max_depth:
        return "the depth is set to 0"
    if models and all(drafter.record_with(model).too_slow for model in models):
        return "it is over three times as slow as another replica"
    if not drafter.ready:
        return "it is being timed again, after a late answer or a while without calls"
    lacks = [loop.speculator.why_unsupplied(drafter) for loop in loops]
    if lacks and all(lacks):
        return lacks[0]
    if any(loop.speculator.last_plan.is_paused for loop in loops):
        return "drafting lost time though it was priced to pay, so it is paused"
    if whys:
        return _REASONS[whys.most_common(1)[0][0]]
    return "no running request has been given to it" if loops else "no request is running"
