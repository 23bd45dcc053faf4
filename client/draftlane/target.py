"""One target replica, as the coordinator knows it."""

import asyncio
import hashlib
from dataclasses import replace
from weakref import WeakValueDictionary

from draftlane.admission import LaneFactory
from draftlane.calibration import Subject, Tables
from draftlane.calls import ServiceInfo, TokenizerFiles
from draftlane.errors import ServiceUnavailableError
from draftlane.lane import Lane
from draftlane.links import TargetLink
from draftlane.log import log
from draftlane.prefixes import Prefixes
from draftlane.pricing.costs import PassCosts
from draftlane.text.tokenizer import PromptEncoder


class Encoders:
    """One for all the replicas that sent the same files, since a large vocabulary takes over 100 MB."""

    def __init__(self) -> None:
        self._known: WeakValueDictionary[tuple[bytes, str], PromptEncoder] = WeakValueDictionary()

    async def of(self, files: TokenizerFiles) -> PromptEncoder:
        rest = files.chat_template, sorted(files.special_tokens.items()), files.eos_token_ids, files.control_tokens
        key = hashlib.sha256(files.tokenizer_json).digest(), repr(rest)
        return self._known.get(key) or self._known.setdefault(key, await asyncio.to_thread(PromptEncoder, files))


class Target:
    info: ServiceInfo
    encoder: PromptEncoder
    prefixes: Prefixes

    def __init__(self, link: TargetLink, tables: Tables | None, encoders: Encoders, served_name: str | None) -> None:
        """Usable after the first `refresh`. Without `tables` nothing is priced, so nothing is measured."""
        self.link, self._tables, self._encoders, self._served_name = link, tables, encoders, served_name
        self.costs: PassCosts | None = None
        self._subject: Subject | None = None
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
        info = await self.link.info()
        if not self._subject and self.link.draining:
            raise ServiceUnavailableError(f"the target at {self.link.address} is draining")
        if Subject.of(info) != self._subject:
            if info.inexact:
                log.warning("the target is inexact: drafting and batching may change tokens", address=self.link.address)
            encoder = await self._encoders.of(await self.link.tokenizer())
            if cause := encoder.template.fault:
                log.warning("the chat template cannot render a chat", address=self.link.address, cause=cause)
            self.costs = PassCosts(await self._tables.for_target(self.link, info)) if self._tables else None
            self.encoder, self._subject = encoder, Subject.of(info)
        self._take(info)

    async def check(self) -> None:
        """Safe beside a round, unlike `refresh`: it raises if the target is gone, or is not what it was."""
        info = await self.link.info()
        if replace(self.info, instance_id=info.instance_id) != info:
            raise ServiceUnavailableError(f"the target at {self.link.address} has been replaced")
        self._take(info)

    def _take(self, info: ServiceInfo) -> None:
        if info.instance_id != self._instance_id:
            self.prefixes = Prefixes(info)
        self.info, self._instance_id = info, info.instance_id

    def can_continue(self, lane: Lane) -> bool:
        is_same = (lane.model, lane.numerics_id) == (self.model, self.info.numerics_id)
        return is_same and lane.max_length <= self.info.max_model_len
