"""`draftlane status`, `draftlane swap-drafter` and `draftlane scope`."""

import asyncio
import json
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, BadParameter, Option

from draftlane.cli.canary import describe_canary, describe_candidate, promote_if_better
from draftlane.cli.keys import KeyOptions
from draftlane.cli.options import parse_address, parse_url
from draftlane.cli.scopes import describe_learning
from draftlane.cli.tables import printable
from draftlane_proto.sampling import check_range
from draftlane_proto.scopes import Action

if TYPE_CHECKING:
    from draftlane.gateway.client import GatewayClient

_Gateway = Annotated[str, Option(parser=parse_url, metavar="URL", help="The gateway to ask.")]
_AsJson = Annotated[bool, Option("--json", help="Print the gateway's status as one JSON object.")]
_DEFAULT_URL = "http://127.0.0.1:8000"


def status(keys: KeyOptions, gateway: _Gateway = _DEFAULT_URL, as_json: _AsJson = False) -> None:
    """Show what a gateway has attached, and whether drafting pays."""
    _show(asyncio.run(ask(gateway, keys.admin_key or keys.api_key)), as_json)


def swap_drafter(
    drafters: Annotated[list[str], Argument(metavar="ADDR...|none", help="The new drafter's replicas.")],
    keys: KeyOptions,
    gateway: _Gateway = _DEFAULT_URL,
    model: Annotated[
        str | None, Option(help="The served model whose drafter changes. [default: every model that the new one fits]")
    ] = None,
    share: Annotated[
        float | None,
        Option(
            help="The new drafter's share of the streams. Under 1 it is a canary, and 0 ends the canary. "
            "[default: 1; 0.5 with --if-better]"
        ),
    ] = None,
    if_better: Annotated[
        bool, Option("--if-better", help="Promote the canary once it is measurably better, or else remove it.")
    ] = False,
    deadline: Annotated[
        float | None, Option(metavar="SECONDS", help="How long a canary lasts. [default: never; 600 with --if-better]")
    ] = None,
    as_json: _AsJson = False,
) -> None:
    """Move one gateway's streams, or a share of them, to another drafter, until that gateway restarts."""
    addresses = [] if drafters == ["none"] else list(map(parse_address, drafters))
    if share is None:
        share = 0.5 if if_better else 1
    check_range("--share", share, 0, 1)
    if deadline is not None:
        check_range("--deadline", deadline, 0, above=True)
    if (if_better or deadline) and not 0 < share < 1:
        raise BadParameter("--if-better and --deadline are for a canary, whose --share is between 0 and 1")

    async def swap() -> dict[str, Any]:
        async with _connect(gateway, keys.admin_key or keys.api_key) as client:
            if not if_better:
                return await client.swap(addresses, share, deadline, model)
            return await promote_if_better(client, addresses, share, deadline or 600, model)

    _show(asyncio.run(swap()), as_json)


def scope(
    action: Annotated[Action, Argument(metavar="ACTION", help="pin, unpin, roll-back or forget.")],
    name: Annotated[str, Argument(metavar="SCOPE", help="The scope's name.")],
    keys: KeyOptions,
    version: Annotated[
        str | None, Argument(help="To pin: the start of a digest, or `first`. [default: the one that drafts now]")
    ] = None,
    gateway: _Gateway = _DEFAULT_URL,
    as_json: _AsJson = False,
) -> None:
    """Pin, unpin or roll back the version of a head that a scope has learnt, or forget all that it has."""

    async def command() -> dict[str, Any]:
        async with _connect(gateway, keys.admin_key or keys.api_key) as client:
            return await client.command_scope(name, action, version)

    _show(asyncio.run(command()), as_json)


async def ask(url: str, key: str | None) -> dict[str, Any]:
    async with _connect(url, key) as gateway:
        return await gateway.status()


def _connect(url: str, key: str | None) -> "AbstractAsyncContextManager[GatewayClient]":
    from draftlane.gateway.client import GatewayClient  # its HTTP library is slow to import

    return GatewayClient.connect(url, key)


def _show(found: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(found))
        return
    load = f"{found['running']} running, {found['waiting']} waiting"
    state = "paused" if found.get("paused") else "ready" if found["ready"] else "not ready"
    lines = [f"{state}: {found['policy']} policy, {load}"]
    has_several_models = len({row["served_model_name"] for row in found["targets"] if row["attached"]}) > 1
    for role in ("target", "drafter"):
        for row in found[f"{role}s"]:
            lines.append(f"{role} {row['address']}: {'in use' if row['in_use'] else 'not in use: ' + row['reason']}")
            if row["attached"]:
                lines += f"  {_name(row)} on {row['hardware']}", f"  {row['lanes']} lanes, {_figures(row)}"
            if has_several_models and row.get("serves"):
                lines.append(f"  drafts for {', '.join(row['serves'])}")
            if cause := row.get("chat_template_error"):
                lines.append(f"  {cause}")
    if not found["drafters"]:
        lines.append("no drafter")
    for adapter in found.get("adapters", ()):
        lines.append(f"adapter {adapter['name']} of {adapter['parent'] or 'no model yet'}: {adapter['digest']}")
    for canary in found.get("canaries", ()):
        lines += describe_canary(canary, f"canary for {canary['model']}:" if has_several_models else "canary")
    lines += map(describe_candidate, found.get("candidates", ()))
    if learning := found.get("learning"):
        lines += describe_learning(learning)
    if promoted := found.get("promoted"):
        lines += describe_canary(promoted, "promoted")
    print(*map(printable, lines), sep="\n")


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
