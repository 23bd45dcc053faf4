"""Tools for a template that has none: they go into its ordinary turns as text, in the Hermes format."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from draftlane.chat.checks import json_object
from draftlane.chat.messages import Message, ToolCall
from draftlane.chat.options import Tool

# Small models are touchy: one that is told of the result's tags here writes those in place of a call.
_INSTRUCTIONS = """You have access to the following tools:
<tools>
{tools}
</tools>

Answer in plain words if you can. Only if the request needs one of these tools, reply with a call to it, in this format:
<tool_call>
{{"name": "function_name", "arguments": {{"argument": "value"}}}}
</tool_call>"""
# With the tags alone, they make the same call again.
_RESULTS = "The tool returned this:\n{}\nIf that is all you need, answer me in plain words."
_TAG_START = re.compile(r"<(?=/?tool(s|_call|_response)>)")


def with_tools_as_text(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    turns: list[Message] = []
    for are_results, group in groupby(messages, lambda message: message.role == "tool"):
        if are_results:
            results = (f"<tool_response>\n{_TAG_START.sub('&lt;', each.content)}\n</tool_response>" for each in group)
            turns.append(Message("user", _RESULTS.format("\n".join(results))))
        else:
            turns += map(_with_calls_as_text, group)
    if not tools:
        return turns
    instructions = _INSTRUCTIONS.format(tools="\n".join(_json(tool.as_dict()) for tool in tools))
    if turns[0].role in ("system", "developer"):
        return [replace(turns[0], content=f"{turns[0].content}\n\n{instructions}"), *turns[1:]]
    return [Message("system", f"You are a helpful assistant. {instructions}"), *turns]


def arguments_of(call: ToolCall) -> dict[str, object]:
    return json_object(f"the arguments of the call to {call.name}", call.arguments or "{}")


def _with_calls_as_text(message: Message) -> Message:
    if not message.tool_calls:
        return message
    calls = (_json({"name": call.name, "arguments": arguments_of(call)}) for call in message.tool_calls)
    parts = [message.content, *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
    return replace(message, content="\n".join(filter(None, parts)), tool_calls=())


def _json(value: object) -> str:
    return _TAG_START.sub(r"\\u003c", json.dumps(value, ensure_ascii=False))
