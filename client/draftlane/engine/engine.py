"""The engine as the gateway and the Python API see it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from draftlane.chat.messages import Message
from draftlane.decisions import Question
from draftlane.engine.decide import Decided, DecisionTerms, decide
from draftlane.engine.job import Job, JobObserver
from draftlane.engine.learning_status import describe_learning
from draftlane.engine.router import EngineOptions, Router
from draftlane.engine.stats import Totals
from draftlane.engine.status import describe
from draftlane.engine.updates import Updates
from draftlane.errors import IncompatibleServiceError, InvalidRequestError, ModelNotFoundError
from draftlane.lanes.factory import LaneFactory
from draftlane.request import Request
from draftlane.rpc.transport import Transport
from draftlane.turns import USUAL_STANDING, Owner, Standing
from draftlane_proto.fusion import Fusion
from draftlane_proto.scopes import Action, check_scope


@dataclass(frozen=True, kw_only=True)
class Usage:
    """Load, summed over the healthy targets."""

    is_ready: bool  # at least one target takes new lanes, or will once this engine has updated it
    num_running: int
    total_pages: int
    free_pages: int
    page_tokens: int | None
    max_model_len: int | None


@dataclass(frozen=True, kw_only=True)
class AdapterLoad:
    running: Sequence[str]  # the names of those with lanes in passes
    waiting: Sequence[str]
    room: int  # how many as large as the largest fit a target at once


class Engine:
    def __init__(self, transport: Transport, options: EngineOptions) -> None:
        self._router = Router(transport, options)
        self.workers = self._router.workers
        self.updates = Updates(self._router)

    async def start(self, targets: Sequence[str], drafters: Sequence[str], *, strict: bool) -> None:
        """Tries each replica once. Those that fail, or that appear later, are taken up in the background.

        If `strict`, each target name must have a replica that answers, and no drafter may be incompatible.
        """
        await self._router.start(targets, drafters, strict=strict)
        if self._router.open_loops:  # otherwise each is checked by its first request
            for adapter in self._router.adapters:
                await self.updates.add_adapter(adapter)

    async def close(self) -> None:
        await self._router.close()

    def submit(
        self,
        requests: Sequence[Request],
        *,
        key: str = "",
        tenant: str = "",
        standing: Standing = USUAL_STANDING,
        scope: str = "",
        model: str | None = None,
        observer: JobObserver | None = None,
        max_backlog: int | None = None,
    ) -> Job:
        """Makes a job, which runs once it is started.

        Targets are shared fairly among keys, and among each key's tenants. `model` overrides the requests' own.
        With a `scope`, any learner is given samples of the replies, and that scope's head drafts them.
        """
        return Job(
            self._router,
            requests,
            model=model or requests[0].model,
            sender=Owner(key, tenant),
            standing=standing,
            scope=scope,
            observer=observer,
            max_backlog=max_backlog,
        )

    async def lane_factory(self, model: str | None) -> LaneFactory:
        loop = await self._router.choose_loop(model)
        assert loop
        return loop.target.lane_factory

    async def decide(
        self, context: str | Sequence[Message], questions: Sequence[Question], terms: DecisionTerms
    ) -> Decided:
        return await decide(self._router, context, questions, terms)

    async def swap_drafters(self, names: Sequence[str], model: str | None = None) -> None:
        """Changes the drafter of one model, or if none is named, of every model that the new drafter fits."""
        await self._router.drafters.swap(names, self._served(model))

    async def try_drafters(self, names: Sequence[str], share: float, seconds: float, model: str | None = None) -> None:
        """Tries a drafter as a canary, with this share of the lanes and for this long. A share of 0 ends the trial."""
        await self._router.drafters.try_out(names, self._served(model), share, seconds)

    async def put_raw_fusion(self, fusion: Fusion) -> None:
        """Has every target that takes lanes give these taps to the windows that ask for them."""
        for loop in self._router.open_loops:
            if not loop.target.info.gives_samples:
                raise IncompatibleServiceError(f"the target at {loop.target.address} gives no samples: upgrade it")
            await loop.target.fusions.put_raw(fusion)

    async def command_scope(self, scope: str, action: Action, version: str) -> None:
        if not self._router.learner:
            raise InvalidRequestError("this gateway has no --learner")
        await self._router.learner.command(check_scope(scope), action, version)

    def learning_status(self, may_see: Callable[[str], bool]) -> dict[str, Any] | None:
        """Describes any learner, and the scopes whose names pass the test."""
        return describe_learning(self._router.learner, may_see) if self._router.learner else None

    def _served(self, model: str | None) -> str | None:
        if not model:
            return None
        if not (name := self.resolve(model)):
            raise ModelNotFoundError("this gateway serves no model yet")
        return name

    @property
    def num_swaps(self) -> int:
        return self._router.drafters.swaps

    @property
    def is_retiming(self) -> bool:
        """Whether a drafter is being timed outside the rounds."""
        return any(not (drafter.ready or drafter.fault) for drafter in self._router.drafters)

    @property
    def has_unrecorded_passes(self) -> bool:
        return any(loop.rounds.has_unrecorded_passes for loop in self._router.loops.values())

    @property
    def models(self) -> list[str]:
        return self._router.models

    @property
    def adapter_names(self) -> list[str]:
        return [adapter.name for adapter in self._router.adapters]

    def is_adapter(self, name: str | None) -> bool:
        return bool(self._router.adapters.find(name))

    @property
    def is_paused(self) -> bool:
        return self._router.gate.is_paused

    def adapter_load(self, model: str) -> AdapterLoad | None:
        """How the model's adapters are being used, if it has any."""
        adapters = self._router.adapters
        sizes = [adapter.size_bytes for adapter in adapters if adapters.parent_of(adapter) == model]
        loops = [loop for loop in self._router.loops.values() if loop.target.model == model]
        if not (sizes and loops):
            return None
        running = set[str]()
        waiting = set[str]()
        for loop in loops:
            for lane in loop.scheduler.lanes:
                if lane.adapter:
                    is_running = lane in loop.scheduler.running and not lane.awaits_adapter
                    (running if is_running else waiting).add(lane.adapter.name)
        room = min(loop.target.info.adapter_bytes for loop in loops) // max(1, *sizes)
        return AdapterLoad(running=sorted(running), waiting=sorted(waiting), room=room)

    def names_of(self, model: str) -> Sequence[str]:
        """All the names of the model that has this one, its own first."""
        return self._router.names_of(model)

    def resolve(self, model: str | None) -> str | None:
        return self._router.resolve(model)

    def status(self, model: str | None = None) -> dict[str, Any]:
        return describe(self._router, model)

    def why_unready(self) -> str:
        return self._router.why_unready()

    def totals(self, model: str) -> Totals:
        return self._router.totals[model]

    def load(self, model: str | None = None) -> Usage:
        loops = [loop for loop in self._router.loops.values() if not loop.fault and model in (None, loop.target.model)]
        open_loops = [loop for loop in self._router.open_loops if loop in loops]
        return Usage(
            is_ready=bool(open_loops) or (bool(loops) and self._router.gate.is_updating),
            num_running=sum(loop.scheduler.num_active for loop in loops),
            total_pages=sum(loop.target.info.total_pages for loop in loops),
            free_pages=sum(loop.target.state.free_pages for loop in loops),
            page_tokens=min((loop.target.info.page_tokens for loop in loops), default=None),
            max_model_len=min((loop.target.info.max_model_len for loop in open_loops), default=None),
        )
