"""One target replica, as the coordinator knows it."""

import asyncio
import hashlib
from dataclasses import replace
from weakref import WeakValueDictionary

from draftlane.errors import ServiceUnavailableError
from draftlane.lanes.factory import LaneFactory
from draftlane.lanes.lane import Lane
from draftlane.lanes.prefix_index import PrefixIndex
from draftlane.log import log
from draftlane.pricing.costs import PassCosts
from draftlane.protocol import ServiceInfo, TokenizerFiles
from draftlane.replicas.calibration import CostTables, ServiceKey
from draftlane.replicas.fusions import FusionRelay
from draftlane.replicas.grammars import GrammarRelay
from draftlane.rpc.target import TargetClient
from draftlane.tasks import Interrupter
from draftlane.text.tokenizer import PromptEncoder


class Encoders:
    """One for all the replicas that sent the same files, since a large vocabulary takes over 100 MB."""

    def __init__(self) -> None:
        self._known: WeakValueDictionary[tuple[bytes, str], PromptEncoder] = WeakValueDictionary()

    async def of(self, files: TokenizerFiles) -> PromptEncoder:
        rest = files.chat_template, sorted(files.special_tokens.items()), files.eos_token_ids, files.control_tokens
        key = (
            hashlib.sha256(files.tokenizer_json).digest(),
            repr([*rest, files.tool_chat_template, sorted(files.defaults.items())]),
        )
        return self._known.get(key) or self._known.setdefault(key, await asyncio.to_thread(PromptEncoder, files))


class TargetReplica:
    info: ServiceInfo
    encoder: PromptEncoder
    prefixes: PrefixIndex

    def __init__(
        self, client: TargetClient, tables: CostTables | None, encoders: Encoders, served_name: str | None
    ) -> None:
        """Usable after the first `refresh`. Without `tables` nothing is priced, so nothing is measured."""
        self.client = client
        self._tables = tables
        self._encoders = encoders
        self._served_name = served_name
        self.costs: PassCosts | None = None
        self.loss = Interrupter()  # for every call that is made outside the rounds
        self.fusions = FusionRelay(client, self.loss)
        self.grammars = GrammarRelay(client, self.loss)
        self._subject: ServiceKey | None = None
        self._instance_id: str | None = None

    @property
    def model(self) -> str:
        """The name that requests ask for."""
        return self._served_name or self.info.served_model_name or self.info.model

    @property
    def lane_factory(self) -> LaneFactory:
        return LaneFactory(self.model, self.info, self.encoder)

    async def refresh(self) -> None:
        """Asks who is at the address. It may have restarted, with other limits or another model."""
        info = await self.client.info()
        if not self._subject and self.client.draining:
            raise ServiceUnavailableError(f"the target at {self.client.address} is draining")
        if ServiceKey.of(info) != self._subject:
            if info.inexact:
                log.warning(
                    "the target is inexact: drafting and batching may change tokens", address=self.client.address
                )
            encoder = await self._encoders.of(await self.client.tokenizer())
            if cause := encoder.template.fault:
                log.warning("the chat template cannot render a chat", address=self.client.address, cause=cause)
            self.costs = PassCosts(await self._tables.for_target(self.client, info)) if self._tables else None
            self.encoder = encoder
            self._subject = ServiceKey.of(info)
        self._take(info)

    async def check(self) -> None:
        """Safe beside a round, unlike `refresh`: it raises if the target is gone, or is not what it was."""
        info = await self.client.info()
        if replace(self.info, instance_id=info.instance_id) != info:
            raise ServiceUnavailableError(f"the target at {self.client.address} has been replaced")
        self._take(info)

    def _take(self, info: ServiceInfo) -> None:
        if info.instance_id != self._instance_id:
            self.prefixes = PrefixIndex(info)
            self.fusions.note_restart()
        self.info = info
        self._instance_id = info.instance_id

    def can_continue(self, lane: Lane) -> bool:
        is_same = (lane.model, lane.numerics_id) == (self.model, self.info.numerics_id)
        is_same &= not lane.grammar or lane.grammar_engine == self.info.grammar_engine
        return (
            is_same and lane.max_length <= self.info.max_model_len and (self.info.scores_prompts or not lane.is_scoring)
        )
