"""Finds a service's replicas in DNS. gRPC by itself would keep to one address, and never look the name up again."""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Sequence

from draftlane.errors import InvalidRequestError
from draftlane_proto.options import split_address

_LOOKUP_SECONDS = 5.0


async def look_up(name: str) -> list[str]:
    """Returns the addresses of a HOST:PORT, or none if the name has no record. Raises OSError if DNS itself fails."""
    host, port = split_address(name)
    try:
        async with asyncio.timeout(_LOOKUP_SECONDS):
            records = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except UnicodeError:
        raise InvalidRequestError(f"{host!r} is not a host name") from None
    except socket.gaierror as error:
        if error.errno in (socket.EAI_NONAME, socket.EAI_NODATA):
            return []
        raise
    # One family only, or a replica with both kinds of address would count twice.
    ipv4 = {f"{record[4][0]}:{port}" for record in records if record[0] == socket.AF_INET}
    return sorted(ipv4 or {f"[{record[4][0]}]:{port}" for record in records})


class Resolver:
    """Tracks the addresses behind some names. While DNS is down, each name keeps its last answer."""

    def __init__(self, names: Sequence[str], look_up: Callable[[str], Awaitable[list[str]]]) -> None:
        self._look_up = look_up
        self.addresses: dict[str, list[str]] = {name: [] for name in names}

    async def refresh(self) -> dict[str, str]:
        """Looks every name up again. Returns each address, with a name that it was found under."""
        answers = await asyncio.gather(*map(self._look_up, self.addresses), return_exceptions=True)
        for name, answer in zip(list(self.addresses), answers, strict=True):
            if isinstance(answer, list):
                self.addresses[name] = answer
            elif not isinstance(answer, OSError):
                raise answer
        return {address: name for name, addresses in self.addresses.items() for address in addresses}
