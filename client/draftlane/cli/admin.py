"""`draftlane status` and `draftlane swap-drafter`."""

import asyncio
import json
from typing import Annotated, Any

from typer import Argument, Option

from draftlane.cli.keys import KeyOptions
from draftlane.cli.options import parse_address, parse_url
from draftlane.cli.tables import printable

_Gateway = Annotated[str, Option(parser=parse_url, metavar="URL")]
_AsJson = Annotated[bool, Option("--json", help="Print the gateway's status as one JSON object.")]
_DEFAULT_URL = "http://127.0.0.1:8000"


def status(keys: KeyOptions, gateway: _Gateway = _DEFAULT_URL, as_json: _AsJson = False) -> None:
    """Show what a gateway has attached, and whether drafting pays."""
    _show(asyncio.run(ask(gateway, keys.api_key or keys.admin_key)), as_json)


def swap_drafter(
    drafters: Annotated[list[str], Argument(metavar="ADDR...|none", help="The new drafter's replicas.")],
    keys: KeyOptions,
    gateway: _Gateway = _DEFAULT_URL,
    as_json: _AsJson = False,
) -> None:
    """Move one gateway's lanes to another drafter, until that gateway restarts."""
    addresses = [] if drafters == ["none"] else list(map(parse_address, drafters))
    _show(asyncio.run(ask(gateway, keys.admin_key or keys.api_key, addresses)), as_json)


async def ask(url: str, key: str | None, drafters: list[str] | None = None) -> dict[str, Any]:
    """The gateway's status, after a swap if `drafters` is given."""
    from draftlane.gateway.client import GatewayClient  # its HTTP library is slow to import

    async with GatewayClient.connect(url, key) as gateway:
        return await (gateway.status() if drafters is None else gateway.swap(drafters))


def _show(found: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(found))
        return
    load = f"{found['running']} running, {found['waiting']} waiting"
    lines = [f"{'ready' if found['ready'] else 'not ready'}: {found['policy']} policy, {load}"]
    for role in ("target", "drafter"):
        for row in found[f"{role}s"]:
            lines.append(f"{role} {row['address']}: {'in use' if row['in_use'] else 'not in use: ' + row['reason']}")
            if row["attached"]:
                lines += f"  {_name(row)} on {row['hardware']}", f"  {row['lanes']} lanes, {_figures(row)}"
            if cause := row.get("chat_template_error"):
                lines.append(f"  {cause}")
    print(*map(printable, lines if found["drafters"] else [*lines, "no drafter"]), sep="\n")


def _name(row: dict[str, Any]) -> str:
    return f"{row['model']} {row['quantization']}".strip()


def _figures(row: dict[str, Any]) -> str:
    if "numerics_id" in row:
        price = f"{row['pass_ms']:.1f} ms for a one-token pass, " if row["pass_ms"] else ""
        return (
            f"{price}{row['free_pages']} of {row['total_pages']} KV cache pages free, numerics id {row['numerics_id']}"
        )
    price = f"{row['hold_ms']:.1f} ms to draft 4 tokens, " if row["hold_ms"] else ""
    return f"{price}{row['drafts_accepted']} of {row['drafts_made']} drafts accepted"
