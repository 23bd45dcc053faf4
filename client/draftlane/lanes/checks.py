"""Checks finished replies against what their grammars could not enforce, off the event loop."""

from collections.abc import Sequence
from functools import partial

from draftlane.errors import InvalidReplyError
from draftlane.lanes.workers import WorkerThread
from draftlane.text.reply_parser import Check
from draftlane.text.schemas.checker import SchemaChecker
from draftlane.turns import Owner


class ReplyChecker:
    def __init__(self) -> None:
        self._thread = WorkerThread(rests=False)
        self._checker = SchemaChecker()

    async def require_valid(self, owner: Owner, checks: Sequence[Check]) -> None:
        for check in checks:
            if fault := await self._thread.run(owner, partial(self._checker.fault_in, check.text, check.schema)):
                raise InvalidReplyError(f"{check.subject} failed the check against its schema: {fault}")

    def close(self) -> None:
        self._checker.close()
