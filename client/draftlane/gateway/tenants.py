"""Which requests may share cached prefixes, and what a drafter has learnt."""

import hashlib
from collections.abc import Sequence
from typing import Literal

from pydantic_core import to_json

from draftlane.log import log
from draftlane.request import fresh_salt

Sharing = Literal["tenant", "key", "all"]


class Tenants:
    def __init__(self, sharing: Sharing) -> None:
        self._sharing, self._has_advised = sharing, False

    def salt_for(self, key: str, identifiers: Sequence[object], cache_salt: str, request_id: str) -> str:
        """Every gateway gives a tenant the same one. `identifiers` are the fields that name a user, in order."""
        identifiers = [None if each == "" else each for each in identifiers]
        if self._sharing == "tenant" and not cache_salt and all(each is None for each in identifiers):
            self._advise(request_id)
            return fresh_salt()
        tenant = {"tenant": [key, *identifiers], "key": [key], "all": []}[self._sharing]
        return hashlib.sha256(to_json([self._sharing, tenant, cache_salt])).hexdigest()

    def _advise(self, request_id: str) -> None:
        if not self._has_advised:
            self._has_advised = True
            log.info(
                "a request named no tenant, so it shares no cached prefix with others",
                fix="send user, safety_identifier, prompt_cache_key or cache_salt; "
                "or, if users trust each other, start with --share-prefixes key or all",
                request_id=request_id,
            )
