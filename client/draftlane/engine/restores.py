"""Has a target bring new lanes' pages in from its cache tiers, outside the rounds. Only those lanes wait."""

import asyncio
from typing import NamedTuple

from draftlane.errors import DraftlaneError
from draftlane.lanes.cursor import CacheCursor
from draftlane.lanes.lane import Lane
from draftlane.lanes.prefix_index import Key
from draftlane.log import log
from draftlane.replicas.target import TargetReplica
from draftlane.turns import Turns

_MOST_CALLS = 16  # each call holds one of the target's threads


class _Call(NamedTuple):
    task: asyncio.Task[None]
    lanes: list[Lane]  # that wait for it, as a request's choices do


class Restores:
    def __init__(self, target: TargetReplica) -> None:
        self._target = target
        self._turns = Turns(_MOST_CALLS)
        self._calls: dict[Key, _Call] = {}  # by the text's last page
        self._keys: dict[Lane, Key] = {}

    def ask(self, lane: Lane, cursor: CacheCursor) -> None:
        """Pauses a lane that has just been given its pages, if the target's tiers may have some of its tokens."""
        if cursor.has_asked_tiers or not self._target.info.tier_pages:
            return
        cursor.has_asked_tiers = True
        if not (key := self._target.prefixes.last_page(lane)):
            return
        if key not in self._calls:
            self._calls[key] = _Call(asyncio.create_task(self._restore(key, lane)), [])
        self._calls[key].lanes.append(lane)
        self._keys[lane] = key
        lane.awaits_pages = True

    def forget(self, lane: Lane) -> None:
        """Ends the wait of a lane that has lost its pages or ended."""
        if key := self._keys.pop(lane, None):
            lane.awaits_pages = False
            call = self._calls[key]
            call.lanes.remove(lane)
            if not call.lanes:
                del self._calls[key]
                call.task.cancel()

    async def _restore(self, key: Key, lane: Lane) -> None:
        """A failure is no error here. The lanes compute their tokens, and find out then if the target is lost."""
        target = self._target
        tokens = lane.history.tokens[:-1]
        guessed = target.prefixes.held_for(lane)
        try:
            async with target.loss.scope(), self._turns.take(lane.owner):
                held = await target.client.restore(target.info.numerics_id, lane.salt, lane.adapter_digest, tokens)
            target.prefixes.correct(lane, guessed=guessed, held=held)
        except DraftlaneError as error:
            log.debug("pages not restored", request_id=lane.request.request_id, cause=str(error))
        finally:
            if (call := self._calls.get(key)) and call.task is asyncio.current_task():
                del self._calls[key]
                for each in call.lanes:
                    del self._keys[each]
                    each.awaits_pages = False
                    each.wake()
