"""One target replica, as the coordinator knows it."""

import asyncio
import hashlib
from collections.abc import Callable
from dataclasses import replace
from weakref import WeakValueDictionary

from draftlane.errors import DraftlaneError, ServiceUnavailableError
from draftlane.lanes.factory import LaneFactory
from draftlane.lanes.lane import Lane
from draftlane.lanes.prefix_index import PrefixIndex
from draftlane.log import log
from draftlane.pricing.costs import PassCosts
from draftlane.protocol import ReportListener, ServiceInfo, StateReport, TokenizerFiles
from draftlane.replicas.adapters import AdapterRelay
from draftlane.replicas.calibration import CostTables, ServiceKey
from draftlane.replicas.fusions import FusionRelay
from draftlane.replicas.grammars import GrammarRelay
from draftlane.replicas.uploads import Uploader
from draftlane.replicas.versions import Versions
from draftlane.rpc.clients import NO_DEMAND
from draftlane.rpc.target import TargetClient
from draftlane.tasks import POLL_SECONDS, Interrupter
from draftlane.text.tokenizer import PromptEncoder
from draftlane_proto.messages import Demand, Share, WeightsVersion


class Encoders:
    """Shares one encoder among the replicas that sent the same files, since a large vocabulary takes over 100 MB."""

    def __init__(self) -> None:
        self._known: WeakValueDictionary[tuple[bytes, str], PromptEncoder] = WeakValueDictionary()

    async def of(self, files: TokenizerFiles) -> PromptEncoder:
        settings = [
            files.chat_template,
            files.tool_chat_template,
            sorted(files.special_tokens.items()),
            files.eos_token_ids,
            files.control_tokens,
            sorted(files.defaults.items()),
        ]
        key = hashlib.sha256(files.tokenizer_json).digest(), repr(settings)
        if encoder := self._known.get(key):
            return encoder
        return self._known.setdefault(key, await asyncio.to_thread(PromptEncoder, files))


class TargetState:
    """What the target last said about itself. Only `update` writes it."""

    def __init__(self) -> None:
        self.free_pages = 0
        self.draining = False
        self.share = Share()

    def update(self, report: StateReport) -> None:
        self.free_pages = report.free_pages
        if report.draining is not None:
            self.draining = report.draining
        if report.share is not None:
            self.share = report.share


class TargetReplica:
    # The first `refresh` sets these three.
    info: ServiceInfo
    encoder: PromptEncoder
    prefixes: PrefixIndex

    def __init__(
        self,
        open_client: Callable[[ReportListener], TargetClient],
        tables: CostTables | None,
        encoders: Encoders,
        versions: Versions,
        served_name: str | None,
    ) -> None:
        """Without `tables` nothing is priced, so the target's costs are not measured."""
        self.state = TargetState()
        self.client = open_client(self.state.update)
        self.address = self.client.address
        self.costs: PassCosts | None = None
        self.loss = Interrupter()  # breaks into every call that is made outside the rounds
        self._uploader = Uploader(self.loss)
        self.fusions = FusionRelay(self.client, self._uploader)
        self.grammars = GrammarRelay(self.client, self._uploader)
        self.adapters = AdapterRelay(self.client, self._uploader)
        self._versions = versions
        self._tables = tables
        self._encoders = encoders
        self._served_name = served_name
        self._subject: ServiceKey | None = None
        self._instance_id: str | None = None

    @property
    def model(self) -> str:
        """The name that requests ask for."""
        return self._served_name or self.info.served_model_name or self.info.model

    @property
    def lane_factory(self) -> LaneFactory:
        return LaneFactory(self.model, self.info, self.encoder)

    @property
    def is_behind(self) -> bool:
        """Whether another replica has later weights."""
        return self._versions.is_behind(self.info)

    async def refresh(self, demand: Demand = NO_DEMAND) -> None:
        """Asks who is at the address. The target may have restarted, with other limits, weights or another model."""
        info = await self._ask(demand)
        if not self._subject and self.state.draining:
            raise ServiceUnavailableError(f"the target at {self.address} is draining")
        if self._versions.is_behind(info):
            await self._catch_up(self._versions.latest_for(info))
            info = await self._ask(demand)
        if not info.numerics_id:
            raise ServiceUnavailableError(f"the target at {self.address} failed half-way through an update")
        if ServiceKey.of(info) != self._subject:
            if info.inexact:
                log.warning("the target is inexact: drafting and batching may change tokens", address=self.address)
            encoder = await self._encoders.of(await self.client.tokenizer())
            if cause := encoder.template.fault:
                log.warning("the chat template cannot render a chat", address=self.address, cause=cause)
            self.costs = PassCosts(await self._tables.for_target(self.client, info)) if self._tables else None
            self.encoder = encoder
            self._subject = ServiceKey.of(info)
        self._take(info)

    async def check(self, demand: Demand) -> None:
        """Raises if the target is gone, or is not what it was. Unlike `refresh`, this is safe during a round."""
        info = await self._ask(demand)
        if replace(self.info, instance_id=info.instance_id) != info:
            raise ServiceUnavailableError(f"the target at {self.address} has been replaced")
        if self.is_behind and not demand.held_pages:  # lanes that it has begun may finish first
            raise ServiceUnavailableError(f"the target at {self.address} has older weights than another replica")
        self._take(info)

    def forget_prefixes(self) -> None:
        self.prefixes = PrefixIndex(self.info)

    def can_continue(self, lane: Lane) -> bool:
        """Whether this target would give the lane the same tokens as the one that it was made for."""
        return (
            lane.model == self.model
            and lane.numerics_id == self.info.numerics_id
            and (not lane.grammar or lane.grammar_engine == self.info.grammar_engine)
            and (not lane.adapter or self.info.adapter_bytes > 0)
            and (not lane.sampling.processed_logprobs or self.info.processes_logprobs)
            and lane.max_length <= self.info.max_model_len
        )

    async def close(self, last_demand: Demand = NO_DEMAND) -> None:
        await self._uploader.close()
        await self.client.close(last_demand)

    async def _ask(self, demand: Demand) -> ServiceInfo:
        info = await self.client.info(demand)
        self._versions.note(info)
        return info

    async def _catch_up(self, version: WeightsVersion) -> None:
        try:
            await self.client.update_weights(version)
        except DraftlaneError as error:
            await asyncio.sleep(POLL_SECONDS)  # each try may read the whole checkpoint
            raise ServiceUnavailableError(f"the target at {self.address} has older weights: {error}") from None
        log.info("target brought up to date", address=self.address, folder=version.folder)

    def _take(self, info: ServiceInfo) -> None:
        has_restarted = info.instance_id != self._instance_id
        if has_restarted or info.weights != self.info.weights:
            self.prefixes = PrefixIndex(info)
        if has_restarted:
            self.fusions.note_restart()
            self.adapters.note_restart()
        self.fusions.note_held(info.fusion_digests)
        self.info = info
        self._instance_id = info.instance_id
