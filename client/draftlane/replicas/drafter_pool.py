"""Each model's drafter, any canary beside it, and the swaps between them."""

import asyncio
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from draftlane.errors import InvalidRequestError, ModelRequiredError, ServiceUnavailableError
from draftlane.log import log
from draftlane.pricing.acceptance import DrafterChances
from draftlane.protocol import ServiceInfo
from draftlane.replicas.calibration import CostTables
from draftlane.replicas.canary import Canary
from draftlane.replicas.candidate import CandidateTrial, Declarations
from draftlane.replicas.drafter import DrafterReplica, require_compatible
from draftlane.replicas.drafter_group import DrafterGroup
from draftlane.replicas.features import FeatureStore
from draftlane.replicas.target import TargetReplica
from draftlane.rpc.transport import Transport
from draftlane.tasks import POLL_SECONDS, TaskSet, cancel

# A round waits for its slowest hold. So a replica loses its lanes at 3 times the best one's price, and gets new ones
# again under 2 times. The allowance keeps noise from deciding among very quick ones.
_SLOW_FACTOR = 3
_FAIR_FACTOR = 2
_ALLOWANCE_MS = 10
_UPLOAD_WAIT_SECONDS = 10.0


class DrafterPool:
    """Holds every drafter replica.

    A model uses those of the default group that fit it, until a swap or a declaration gives it its own group.
    """

    def __init__(
        self,
        targets: Callable[[], list[TargetReplica]],
        models: Callable[[], list[str]],
        tables: CostTables | None,
        transport: Transport,
        *,
        hold_timeout: float | None,
    ) -> None:
        self._hold_timeout = hold_timeout
        self._targets = targets
        self._models = models
        self._tables = tables
        self._transport = transport
        self.features = FeatureStore()
        self.swaps = 0
        self.trials: dict[str, CandidateTrial] = {}  # of declared candidates, by model
        self._commanded: dict[str, Canary] = {}  # the canaries that a command started, by model
        self._candidates: dict[str | None, tuple[DrafterGroup, float]] = {}  # each with its share, as declared
        self._default = self._group((), None)
        self._chosen: dict[str, DrafterGroup] = {}  # by model
        self._changing = asyncio.Lock()
        self._closing = TaskSet()
        self._watcher = asyncio.create_task(self._watch())

    def __iter__(self) -> Iterator[DrafterReplica]:
        return (drafter for group in self.groups for drafter in group)

    @property
    def groups(self) -> list[DrafterGroup]:
        """Every group that any model uses or has on trial, each once."""
        on_trial = (canary.group for canary in self._commanded.values())
        declared = (group for group, _ in self._candidates.values())
        return list(dict.fromkeys([self._default, *self._chosen.values(), *on_trial, *declared]))

    def canary_of(self, model: str) -> Canary | None:
        trial = self.trials.get(model)
        return self._commanded.get(model) or (trial.canary if trial else None)

    def groups_of(self, model: str) -> list[DrafterGroup]:
        """The group of the model's drafter, followed by that of its canary if it has one."""
        current = self._chosen.get(model, self._default)
        if (trial := self.trials.get(model)) and trial.verdict == "better":
            current = trial.group
        canary = self.canary_of(model)
        return [current, canary.group] if canary else [current]

    def models_served_by(self, drafter: DrafterReplica) -> list[str]:
        return [
            model
            for model in self._models()
            if any(drafter in group for group in self.groups_of(model)) and self._fits(drafter, model)
        ]

    async def start(self, names: Sequence[str], declared: Declarations, *, strict: bool) -> None:
        async with self._changing:
            self._default = self._group(names, None)
            await self._default.start(strict=strict)
            await self._send_fusions(self._default, self._models())
            for model, own_names in declared.drafters.items():
                self._chosen[model] = self._group(own_names, model)
                await self._chosen[model].start(strict=strict)
                await self._send_fusions(self._chosen[model], [model])
            for wanted, candidate in declared.candidates.items():  # they are attached in the background
                self._candidates[wanted] = self._group(candidate.names, wanted), candidate.share

    async def swap(self, names: Sequence[str], model: str | None) -> None:
        """Changes the drafter of one model, or if none is named, of every model that the new drafter fits.

        The new replicas are checked and timed while the old ones work. If none is usable, nothing changes. It ends
        those models' canaries. A canary that has these names takes over, with all that has been learnt of it.
        """
        async with self._changing:
            trials = self._canaries_named(names, model)
            on_trial = (canary.group for canary in trials.values())
            group = next((each for each in on_trial if not any(drafter.fault for drafter in each)), None)
            if not group:
                group = self._group(names, model)
                await self._start_or_refuse(group, model)
            models = self._models_for(group, model)
            before = self.groups
            for each in models:
                self._end_canary(each)
            if not model and models == self._models():
                self._default = group
                self._chosen = {}
            else:
                self._chosen |= dict.fromkeys(models, group)
                self._default.drop_names(lambda drafter: self._is_replaced(drafter, models))
            self._clear_unused([*before, group])
            self.swaps += 1
            log.info("drafter swapped", to=list(names), models=models)

    async def try_out(self, names: Sequence[str], model: str | None, share: float, seconds: float = math.inf) -> None:
        """Gives a canary this share of the lanes, for this long, in place of any other. A share of 0 ends it."""
        async with self._changing:
            trials = self._canaries_named(names, model)
            before = self.groups
            if not share:
                self._end_trials(list(trials), model)
            else:
                for canary in (trials or await self._start_trials(names, model)).values():
                    canary.share = share
                    canary.ends_at = asyncio.get_running_loop().time() + seconds
                log.info("canary started", drafters=list(names), share=share)
            self._clear_unused(before)

    async def close(self) -> None:
        await cancel(self._watcher)
        for group in self.groups:
            group.clear()
        await self._closing.wait()

    def _canaries_named(self, names: Sequence[str], model: str | None) -> dict[str, Canary]:
        return {
            own_model: canary
            for own_model, canary in self._commanded.items()
            if model in (None, own_model) and canary.group.is_named(names)
        }

    async def _start_trials(self, names: Sequence[str], model: str | None) -> dict[str, Canary]:
        group = self._group(names, model)
        addresses = await group.names.refresh()
        for drafter in self:
            in_use_by = [each for each in self.models_served_by(drafter) if drafter in self.groups_of(each)[0]]
            if drafter.address in addresses and (model in in_use_by if model else in_use_by):
                raise InvalidRequestError("a canary must be at another address than the drafter in use")
        await self._start_or_refuse(group, model)
        trials = {each: Canary(group, 0) for each in self._models_for(group, model)}
        for each in trials:
            self._end_canary(each)
        self._commanded |= trials
        return trials

    def _end_trials(self, models: Sequence[str], named_model: str | None) -> None:
        others = [canary for model, canary in self._commanded.items() if named_model in (None, model)]
        if others and not models:
            raise InvalidRequestError(f"the canary is {', '.join(others[0].group.names.addresses) or 'none'}")
        for model in models:
            self._end_canary(model)

    def _end_canary(self, model: str) -> None:
        self.trials.pop(model, None)  # a declared candidate is then tried again, against whatever drafter is in use
        if self._commanded.pop(model, None):
            log.info("canary ended", model=model)

    async def _start_or_refuse(self, group: DrafterGroup, model: str | None) -> None:
        if not (group.names.addresses or model) and len(models := self._models()) > 1:
            raise ModelRequiredError(f"with several models, `none` must name one of them: {', '.join(models)}")
        await group.start_or_refuse()
        await self._send_fusions(group, self._models_for(group, model))

    def _models_for(self, group: DrafterGroup, model: str | None) -> list[str]:
        """The models that a swap to this group, or a trial of it, applies to."""
        if model:
            return [model]
        if not group.names.addresses:
            return self._models()
        return [each for each in self._models() if any(self._fits(drafter, each) for drafter in group)]

    def _fits(self, drafter: DrafterReplica, model: str) -> bool:
        return any(target.model == model and drafter.suits(target.info) for target in self._targets())

    def _is_replaced(self, drafter: DrafterReplica, swapped_models: Sequence[str]) -> bool:
        """Whether a replica of the default group was there for those models alone."""
        return any(self._fits(drafter, model) for model in swapped_models) and not self.models_served_by(drafter)

    def _clear_unused(self, groups: Sequence[DrafterGroup]) -> None:
        for group in set(groups).difference(self.groups):
            group.clear()

    async def _send_fusions(self, group: DrafterGroup, models: Sequence[str]) -> None:
        """Uploads the heads' fusions before they get lanes, so that those lanes' prompts have features.

        A target that misses its upload is sent the fusion later.
        """
        targets = [target for target in self._targets() if target.model in models]
        pairs = [(drafter, target) for drafter in group for target in targets if drafter.suits(target.info)]
        started = [drafter.send_fusion(target.fusions) for drafter, target in pairs]
        if uploads := list(filter(None, started)):
            try:
                await asyncio.wait(uploads, timeout=_UPLOAD_WAIT_SECONDS)
            except asyncio.CancelledError:
                group.clear()
                raise

    def _group(self, names: Sequence[str], model: str | None) -> DrafterGroup:
        """Makes a group whose replicas must each fit this model, or any model if none is named."""
        return DrafterGroup(self._transport.resolver(names), partial(self._open, model), self._remove)

    def _open(self, model: str | None, address: str, name: str) -> DrafterReplica:
        client = self._transport.drafter(address, name)
        return DrafterReplica(
            client, partial(self._vet, model), self._tables, self.features, hold_timeout=self._hold_timeout
        )

    def _remove(self, drafter: DrafterReplica) -> None:
        self._closing.start(drafter.close())

    def _vet(self, model: str | None, info: ServiceInfo) -> None:
        """Raises unless a drafter suits at least one target of the model."""
        if not (targets := [target.info for target in self._targets() if model in (None, target.model)]):
            raise ServiceUnavailableError("there is no target yet to check the drafter against")
        require_compatible(info, max(targets, key=info.suits))

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            async with self._changing:
                before = self.groups
                for model, canary in list(self._commanded.items()):
                    if asyncio.get_running_loop().time() > canary.ends_at:
                        self._end_canary(model)
                self._clear_unused(before)
                for group in self.groups:
                    await group.follow_dns()
            for model in self._models():
                self._compare_prices(model)
                self._review_candidate(model)

    def _review_candidate(self, model: str) -> None:
        """Moves the trial of the model's declared candidate on. It waits for any canary that a command started."""
        declared = self._candidates.get(model) or self._candidates.get(None)
        if declared and model not in self._commanded:
            if model not in self.trials:
                self.trials[model] = CandidateTrial(model, *declared)
            targets = [target.info for target in self._targets() if target.model == model]
            self.trials[model].review(self._chosen.get(model, self._default), targets)

    def _compare_prices(self, model: str) -> None:
        """Marks the replicas that are too slow beside the model's fastest.

        A slow canary loses its lanes like any replica, but a quick one takes none from the drafter in use.
        """
        best = math.inf
        for group in self.groups_of(model):
            prices = {
                drafter: drafter.costs.estimate(1, 1)
                for drafter in group
                if drafter.costs and not drafter.fault and self._fits(drafter, model)
            }
            best = min([best, *(ms for drafter, ms in prices.items() if drafter.listed)])
            for drafter, ms in prices.items():
                record = drafter.record_with(model)
                record.too_slow = ms > best * (_FAIR_FACTOR if record.too_slow else _SLOW_FACTOR) + _ALLOWANCE_MS


class TargetDrafters:
    """The part of the pool that one target may use. It follows the target, which may come back with another model."""

    def __init__(self, pool: DrafterPool, target: TargetReplica) -> None:
        self._pool = pool
        self._target = target

    def __iter__(self) -> Iterator[DrafterReplica]:
        info = self._target.info
        return (drafter for group in self.groups for drafter in group if drafter.suits(info))

    @property
    def groups(self) -> list[DrafterGroup]:
        return self._pool.groups_of(self._target.model)

    @property
    def canary(self) -> Canary | None:
        return self._pool.canary_of(self._target.model)

    def chances_of(self, drafter: DrafterReplica) -> Iterable[DrafterChances]:
        """All of a drafter's records of acceptance with this target's model."""
        return drafter.record_with(self._target.model).chances
