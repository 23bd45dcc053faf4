"""What `draftlane status` says of learning."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

_SHOWN_EVENTS = 5
_SHOWN_DIGITS = 12


def describe_learning(learning: dict[str, Any]) -> Iterator[str]:
    yield f"learner {learning['address']}: {'in use' if learning['in_use'] else 'not in use: ' + learning['reason']}"
    yield f"  {learning['samples_sent']} samples sent, {learning['samples_dropped']} dropped"
    for scope in learning["scopes"]:
        on_trial = f", {scope['candidate'][:_SHOWN_DIGITS]} on trial" if scope["candidate"] else ""
        yield f"scope {scope['name']}: version {scope['version'][:_SHOWN_DIGITS]}{on_trial}, {scope['activity']}"
        yield f"  {', '.join(_figures(scope))}"
        for event in scope["history"][-_SHOWN_EVENTS:]:
            when = datetime.fromtimestamp(event["at_seconds"], UTC)
            yield f"  {when:%Y-%m-%d %H:%M:%S} UTC {event['version'][:_SHOWN_DIGITS]} {event['kind']}"


def _figures(scope: dict[str, Any]) -> Iterator[str]:
    yield f"{scope['sample_tokens']} tokens in samples"
    for key, form in (
        ("acceptance", "acceptance {:.2f}"),
        ("tokens_a_round", "{:.2f} tokens a round"),
        ("time_saved", "{:.0%} of the time saved"),
    ):
        if scope[key] is not None:
            yield form.format(scope[key])
