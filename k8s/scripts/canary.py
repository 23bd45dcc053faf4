"""Runs a new drafter beside the deployed one, gives it a share of every gateway's lanes, and pools what they find."""

import contextlib
import copy
import json
import math
import time
from collections.abc import Iterator

from draftlane_proto.canary import canary_verdict
from k8s.scripts.kubectl import POLL_SECONDS, ClusterError, Json, Kubectl, require_startable, role, wait_out

_NAME = "draftlane-canary"
_PORT = 50051
_ADDRESS = f"{_NAME}:{_PORT}"
_LABELS = {"app.kubernetes.io/name": "draftlane", "app.kubernetes.io/component": "canary"}


def pooled_interval(canaries: list[Json]) -> tuple[float, float] | None:
    """The interval of the canary's speed over the current drafter's.

    A gateway counts for more, the narrower its own interval is.
    """
    logs = [[math.log(end) for end in each["ratio_interval"]] for each in canaries if each["ratio_interval"]]
    if not logs:
        return None
    weights = [1 / max(1e-6, (high - low) / 2) ** 2 for low, high in logs]
    middle = sum(weight * (low + high) / 2 for weight, (low, high) in zip(weights, logs, strict=True)) / sum(weights)
    return math.exp(middle - sum(weights) ** -0.5), math.exp(middle + sum(weights) ** -0.5)


class Canary:
    def __init__(self, kubectl: Kubectl, template: Json) -> None:
        """`template` is the template of a drafter's pod."""
        self._kubectl = kubectl
        self._template = copy.deepcopy(template)
        self._template["metadata"]["labels"] |= _LABELS

    @contextlib.contextmanager
    def running(self, start_seconds: float) -> Iterator["Canary"]:
        head = {"metadata": {"name": _NAME, "labels": _LABELS}}
        deployment = {"selector": {"matchLabels": _LABELS}, "replicas": 1, "template": self._template}
        service = {"selector": _LABELS, "clusterIP": "None", "ports": [{"name": "grpc", "port": _PORT}]}
        try:
            self._create({"apiVersion": "apps/v1", "kind": "Deployment", **head, "spec": deployment})
        except ClusterError as error:
            hint = f". If no other swap is running: kubectl delete deployment,service {_NAME}"
            raise ClusterError(str(error) + (hint if "AlreadyExists" in str(error) else "")) from None
        try:
            self._create({"apiVersion": "v1", "kind": "Service", **head, "spec": service})
            wait_out(self._why_not_started, start_seconds)
            yield self
        finally:
            for gateway in self._kubectl.gateways():
                with contextlib.suppress(ClusterError):  # it then ends the trial by itself, a little later
                    self._kubectl.ask(gateway, "swap-drafter", _ADDRESS, "--share=0")
            self._kubectl.run("delete", "deployment,service", _NAME, "--ignore-not-found", "--wait=false")

    def require_better(self, share: float, seconds: float, attach_seconds: float, rollout_seconds: float) -> None:
        """Raises unless the canary proves better.

        If it does, it keeps its lanes while the deployed drafter is replaced.
        """
        lifetime = attach_seconds + seconds + rollout_seconds
        start = "swap-drafter", _ADDRESS, f"--share={share}", f"--deadline={lifetime}"

        def why_not_attached() -> str | None:
            try:
                self._comparisons(start)
            except ClusterError as error:
                return f"a gateway has not attached the canary: {error}"
            return None

        wait_out(why_not_attached, attach_seconds)
        deadline = time.monotonic() + seconds
        while True:
            found = self._comparisons(start)
            lanes = sum(each["canary"]["lanes"] for each in found)
            interval = pooled_interval(found)
            speed = f"{interval[0]:.2f} to {interval[1]:.2f} times as fast" if interval else "too few to compare"
            figures = f"{lanes} lanes on {len(found)} gateways, {speed}"
            verdict = canary_verdict(interval)
            if verdict == "better":
                print(f"The canary is better: {figures}.", flush=True)
                return
            if verdict == "worse":
                raise ClusterError(f"the canary is worse: {figures}. The old drafter stays")
            if time.monotonic() > deadline:
                raise ClusterError(f"the canary is undecided after {seconds:g} s: {figures}. The old drafter stays")
            time.sleep(POLL_SECONDS)

    def _comparisons(self, start: tuple[str, ...]) -> list[Json]:
        """Returns each gateway's comparison. A gateway that has no canary, perhaps because it is new, is given one."""
        found = []
        for gateway in self._kubectl.gateways():
            canary = self._kubectl.ask(gateway, "status")["canary"]
            is_ours = canary and canary["drafters"] == [_ADDRESS]
            found.append(canary if is_ours else self._kubectl.ask(gateway, *start)["canary"])
        return found

    def _create(self, manifest: Json) -> None:
        self._kubectl.run("create", "--filename=-", stdin=json.dumps(manifest))

    def _why_not_started(self) -> str | None:
        for pod in self._kubectl.pods(role("canary")):
            require_startable(pod)
        is_ready = self._kubectl.json("get", f"deployment/{_NAME}")["status"].get("readyReplicas")
        return None if is_ready else "the canary is not ready"
