"""Finds the target replicas, and chooses one for each lane."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from functools import partial

from draftlane.engine.adapters import Adapters, Base, choose_parent
from draftlane.engine.gate import Gate
from draftlane.engine.loop import EngineLoop
from draftlane.engine.stats import Totals
from draftlane.engine.trace import Trace
from draftlane.errors import (
    DraftlaneError,
    FingerprintUnavailableError,
    IncompatibleServiceError,
    InvalidRequestError,
    ModelNotFoundError,
    ModelRequiredError,
    ServiceUnavailableError,
)
from draftlane.lanes.adapter import Adapter, fingerprint_of
from draftlane.lanes.checks import ReplyChecker
from draftlane.lanes.lane import Lane
from draftlane.lanes.workers import Workers
from draftlane.log import log
from draftlane.policy import Policy
from draftlane.replicas.calibration import Calibration, CostTables
from draftlane.replicas.candidate import Declarations
from draftlane.replicas.drafter_pool import DrafterPool, TargetDrafters
from draftlane.replicas.learner import LearnerOptions, LearnerReplica
from draftlane.replicas.sample_sink import SampleSink
from draftlane.replicas.target import Encoders, TargetReplica
from draftlane.replicas.versions import Versions
from draftlane.rpc.transport import Transport
from draftlane.speculation.speculator import Speculator
from draftlane.tasks import POLL_SECONDS, RETRY_SECONDS, cancel

# A replica that holds a lane's prefix gets it though it has more lanes: one more for every 64 tokens, and 4 at most.
_TOKENS_PER_LANE = 64
_MAX_EXTRA_LANES = 4.5
_LANES_FOR_AN_UPLOAD = 1.5  # likewise for one that has its adapter


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    policy: Policy = field(default_factory=Policy)
    calibration: Calibration | None = None
    trace: Trace | None = None
    patience: float = 30.0  # seconds that a request waits for a target
    # Seconds that a round waits for a hold with no price. If None, it goes on without one that is unusually slow.
    hold_timeout: float | None = None
    served_names: Sequence[str] = ()  # if there are any, all targets count as one model, whose own name is the first
    declared: Declarations = field(default_factory=Declarations)
    adapters: Sequence[Adapter] = ()
    learner: LearnerOptions | None = None
    sample_sink: SampleSink | None = None  # takes the samples, if no learner does


class Router:
    def __init__(self, transport: Transport, options: EngineOptions) -> None:
        policy = options.policy
        stored = options.calibration
        self.policy = policy
        self.patience = options.patience
        self.names = transport.resolver(())
        self.workers = Workers()
        self.checker = ReplyChecker()
        self.adapters = Adapters(options.adapters)
        self.versions = Versions()
        self.gate = Gate()
        self.totals: defaultdict[str, Totals] = defaultdict(Totals)  # by model
        self.loops: dict[str, EngineLoop] = {}  # by address
        self.unattached: dict[str, DraftlaneError] = {}  # by address, why each is not in use
        self._attaching: dict[str, asyncio.Task[None]] = {}
        self._tables = CostTables(policy.max_depth, stored) if policy.needs_prices else None
        self._overhead_ms = stored.overhead_ms if stored else 0.0
        self._trace = options.trace
        self._declared = options.declared
        self._transport = transport
        self._watcher: asyncio.Task[None] | None = None
        self._closed = False
        self._served_names = list(dict.fromkeys(options.served_names))
        self._served_name = next(iter(options.served_names), None)
        self._encoders = Encoders()
        self._found_under: dict[EngineLoop, str] = {}  # the name that each was found under
        self._last_models: dict[str, str] = {}  # by name, the model of the last replica to retire
        self.drafters = DrafterPool(
            self._targets, lambda: self.models, self._tables, transport, hold_timeout=options.hold_timeout
        )
        self.learner: LearnerReplica | None = None
        if options.learner:
            client = transport.learner(options.learner.address)
            self.learner = LearnerReplica(client, options.learner.share, self.drafters)
        self._sink: SampleSink | None = self.learner or options.sample_sink

    @property
    def open_loops(self) -> list[EngineLoop]:
        return [loop for loop in self.loops.values() if not (loop.refusal or self._closed)]

    @property
    def models(self) -> list[str]:
        """The names of the models served.

        A model stays listed while its replicas are down or gone, until another is found under the same name.
        """
        if self._served_name:
            return [self._served_name]
        gone = (model for name, model in self._last_models.items() if name not in self._found_under.values())
        return sorted({*gone, *(loop.target.model for loop in self.loops.values())})

    def names_of(self, model: str) -> Sequence[str]:
        return self._served_names if model in self._served_names else [model]

    def resolve(self, model: str | None) -> str | None:
        """The model that a request means, or None while no target has answered. An adapter means its parent."""
        models = self.models
        if not models:
            return None
        if adapter := self.adapters.find(model):
            if not self.adapters.parent_of(adapter) and self.loops:
                self.adapters.add(adapter, self.choose_parent(adapter))
            if not (model := self.adapters.parent_of(adapter)):
                return None
        model = model and self.names_of(model)[0]
        if model and model not in models:
            raise ModelNotFoundError(f"this gateway serves {', '.join(models)}, not {model!r}")
        if not model and len(models) > 1:
            raise ModelRequiredError(f"the request must name a model, since several are served: {', '.join(models)}")
        return model or models[0]

    def choose_parent(self, adapter: Adapter) -> str:
        """The model that the adapter is for, among those of the targets that have answered."""
        bases = {}
        for target in self._targets():
            names = [target.info.model, *self.names_of(target.model)]
            bases[target.model] = Base(names, is_from_hub=bool(target.info.revision))
        return choose_parent(adapter, bases)

    async def await_model(self) -> None:
        """Waits for a target to answer, as long as patience allows."""
        deadline = asyncio.get_running_loop().time() + self.patience
        while not self.loops:
            if self._closed or asyncio.get_running_loop().time() > deadline:
                raise ServiceUnavailableError(self.why_unready())
            await asyncio.sleep(RETRY_SECONDS)

    def passage(self, wanted: Callable[[], bool] = lambda: True) -> AbstractAsyncContextManager[None]:
        return self.gate.passage(lambda: wanted() and not self._closed)

    def loop_for(self, model: str, adapter: Adapter | None, fingerprint: str = "") -> EngineLoop:
        """The least loaded replica that serves the adapter and any pinned fingerprint. The model must have one open."""
        loops = self.open_loops_of(model)
        if adapter and not (loops := [loop for loop in loops if loop.target.info.adapter_bytes]):
            raise InvalidRequestError(f"no target of {model} has memory for adapters: give them --enable-lora")
        served = {loop: fingerprint_of(loop.target.info.numerics_id, adapter) for loop in loops}
        if fingerprint and not (loops := [loop for loop in loops if served[loop] == fingerprint]):
            now = ", ".join(sorted(set(served.values())))
            raise FingerprintUnavailableError(
                f"the fingerprint {fingerprint!r} is not served; the present one is {now}"
            )
        return min(loops, key=_load)

    def open_loops_of(self, model: str | None) -> list[EngineLoop]:
        return [loop for loop in self.open_loops if loop.target.model == model]

    async def start(self, targets: Sequence[str], drafters: Sequence[str], *, strict: bool) -> None:
        self.names = self._transport.resolver(targets)
        for address, name in (await self.names.refresh()).items():
            await self._attach(address, name)  # one at a time: they may share a machine, and are being timed
        for name, addresses in self.names.addresses.items():
            if not self.loops.keys() & addresses:
                error = self.unattached[addresses[0]] if addresses else self._no_address(name)
                if strict:
                    raise error
                log.warning("waiting for a target", cause=str(error))
        self._watcher = asyncio.create_task(self._watch())
        await self.drafters.start(drafters, self._declared, strict=strict)

    def why_unready(self, model: str | None = None) -> str:
        loops = [loop for loop in self.loops.values() if model in (None, loop.target.model)]
        causes = [*(loop.refusal for loop in loops), *self.unattached.values()]
        return str(next(filter(None, causes), self._no_address(", ".join(self.names.addresses))))

    async def choose_loop(self, model: str | None, wanted: Callable[[], bool] = lambda: True) -> EngineLoop | None:
        """Returns the loop of the model's least loaded replica, and waits for one as long as patience allows.

        Returns None once the caller says that it is no longer `wanted`.
        """
        deadline = asyncio.get_running_loop().time() + self.patience
        while wanted():
            if self._closed:
                raise ServiceUnavailableError("the coordinator was closed")
            if loops := self.open_loops_of(self.resolve(model)):
                return min(loops, key=_load)
            if asyncio.get_running_loop().time() > deadline:
                raise ServiceUnavailableError(self.why_unready(model))
            await asyncio.sleep(RETRY_SECONDS)
        return None

    def place(self, lane: Lane) -> None:
        if loop := self._best_for(lane):
            loop.add(lane)
        else:
            lane.fail(IncompatibleServiceError("the target went away while the prompt was being read"))

    async def close(self) -> None:
        self._closed = True
        await cancel(self._watcher, *self._attaching.values())
        await asyncio.gather(*(loop.close() for loop in self.loops.values()))
        await self.drafters.close()
        if self.learner:
            await self.learner.close()
        self.checker.close()
        self.loops = {}  # last, or a drafter would find no target, and warn

    def _targets(self) -> list[TargetReplica]:
        return [loop.target for loop in self.loops.values()]

    @staticmethod
    def _no_address(name: str) -> ServiceUnavailableError:
        return ServiceUnavailableError(f"the target at {name} is unreachable, since DNS gives no address for it")

    def _best_for(self, lane: Lane) -> EngineLoop | None:
        """The replica with the least load, allowing for the lane's adapter and what each holds of its prefix."""

        def cost(loop: EngineLoop) -> float:
            target = loop.target
            load = _load(loop) + _LANES_FOR_AN_UPLOAD * target.adapters.lacks_adapter_of(lane)
            return load - min(_MAX_EXTRA_LANES, target.prefixes.held_for(lane) / _TOKENS_PER_LANE)

        return min((loop for loop in self.open_loops if loop.target.can_continue(lane)), key=cost, default=None)

    def _move(self, lane: Lane, source: EngineLoop) -> bool:
        """Moves the lane to a better replica, or fails it if no replica can ever take it.

        Returns whether it has left the source.
        """
        best = self._best_for(lane)
        can_stay = source.target.can_continue(lane)
        stranded = bool(source.fault) or not can_stay
        if best and (stranded or source.refusal or _load(best) < _load(source) - 1):
            best.add(lane)
            if stranded or source.target.state.draining:
                self.totals[lane.model].failovers += 1
                log.info("lane failed over", request_id=lane.request.request_id, to=best.target.address)
            return True
        is_stuck = stranded or (source.refusal and lane not in source.scheduler.running)
        ids_left = {loop.target.info.numerics_id for loop in self.open_loops_of(lane.model)} if is_stuck else set()
        if ids_left and (lane.listener.may_restart or lane.numerics_id not in ids_left):
            lane.fail(IncompatibleServiceError(f"no target with numerics id {lane.numerics_id} can take the request"))
            return True
        return False

    async def _attach(self, address: str, name: str) -> None:
        open_client = partial(self._transport.target, address, name)
        target = TargetReplica(open_client, self._tables, self._encoders, self.versions, self._served_name)
        self.unattached.setdefault(address, DraftlaneError(f"the target at {address} is being checked and timed"))
        try:
            await target.refresh()
        except BaseException as error:
            await target.close()
            if not isinstance(error, DraftlaneError):
                raise
            if self._watcher and str(error) != str(self.unattached.get(address)):
                log.warning("cannot attach a target", cause=str(error))
            self.unattached[address] = error
            return
        drafters = TargetDrafters(self.drafters, target)
        speculator = Speculator(self.policy, target, drafters, self._overhead_ms, learner=self.learner, sink=self._sink)
        self.loops[address] = EngineLoop(
            target, speculator, self.totals, patience=self.patience, move=self._move, trace=self._trace
        )
        self.unattached.pop(address, None)
        self._found_under[self.loops[address]] = name
        log.info("target attached", address=address, model=target.model, numerics_id=target.info.numerics_id)

    async def _watch(self) -> None:
        """Follows DNS: attaches new replicas, and retires those that have left and have no lanes."""
        while True:
            await asyncio.sleep(POLL_SECONDS)
            listed = await self.names.refresh()
            self._attaching = {address: task for address, task in self._attaching.items() if not task.done()}
            self.unattached = {address: error for address, error in self.unattached.items() if address in listed}
            for address in listed.keys() - self.loops.keys() - self._attaching.keys():
                self._attaching[address] = asyncio.create_task(self._attach(address, listed[address]))
            for address, loop in list(self.loops.items()):
                loop.listed = address in listed
                if not loop.listed and not loop.scheduler:
                    log.info("target retired", address=address)
                    self._last_models[self._found_under.pop(loop)] = loop.target.model
                    await self.loops.pop(address).close()


def _load(loop: EngineLoop) -> int:
    return len(loop.scheduler)
