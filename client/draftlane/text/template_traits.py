"""What a chat template can show, as found by trying it. Its source says too little: many drop a field in silence."""

from dataclasses import dataclass
from typing import Any

from draftlane.errors import InvalidRequestError
from draftlane.text.jinja_template import JinjaTemplate, Verbatim

_MARK = "probe7391"
_CALL_ID = "a1b2c3d4e"  # Mistral's templates take only nine letters and digits
_USER = {"role": "user", "content": "Hello"}


@dataclass(frozen=True, kw_only=True)
class TemplateTraits:
    lists_tools: bool = False
    shows_calls: bool = False
    shows_several_calls: bool = False  # in one turn
    shows_text_beside_calls: bool = False
    shows_arguments_as_text: bool = False  # when they are a string, and not an object
    shows_results: bool = False
    wants_thinking_as_a_part: bool = False  # of the content, and not as a field of its own
    sample_text: str = ""  # all that it wrote when it was tried


def find_traits(template: JinjaTemplate) -> TemplateTraits:
    samples = []

    def shows_mark(*turns: dict[str, Any], tool_name: str = "f") -> bool:
        function = {"name": tool_name, "description": "Does it.", "parameters": {"type": "object", "properties": {}}}
        tools = [{"type": "function", "function": function}]
        try:
            samples.append(template.render([_USER, *turns], {"tools": tools}, generation_prompt=True))
        except InvalidRequestError:
            return False
        return _MARK in samples[-1]

    thinking = {"role": "assistant", "content": "Yes", **thinking_fields(_MARK)}
    return TemplateTraits(
        lists_tools=shows_mark(tool_name=_MARK),
        shows_calls=shows_mark(_calling(_MARK), _result()),
        shows_several_calls=shows_mark(_calling("f", _MARK), _result(), _result()),
        shows_text_beside_calls=shows_mark(_calling("f", content=_MARK), _result()),
        shows_arguments_as_text=shows_mark(_calling("f", arguments=Verbatim(_MARK)), _result()),
        shows_results=shows_mark(_calling("f"), _result(_MARK)),
        wants_thinking_as_a_part=(
            "thinking" in template.literals
            and not shows_mark(thinking)
            and shows_mark({"role": "assistant", "content": thinking_parts(_MARK, "Yes")})
        ),
        sample_text="\0".join(samples),
    )


def thinking_fields(reasoning: str) -> dict[str, str]:
    """Templates have three names for it."""
    return dict.fromkeys(("reasoning", "reasoning_content", "thinking"), reasoning)


def thinking_parts(reasoning: str, content: str) -> list[dict[str, str]]:
    parts = [{"type": "thinking", "thinking": reasoning}]
    return [*parts, {"type": "text", "text": content}] if content else parts


def _calling(*names: str, content: str = "", arguments: object = None) -> dict[str, Any]:
    functions = [{"name": name, "arguments": arguments or {"a": 1}} for name in names]
    calls = [{"id": _CALL_ID, "type": "function", "function": function} for function in functions]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def _result(content: str = "Done") -> dict[str, Any]:
    return {"role": "tool", "content": content, "tool_call_id": _CALL_ID}
