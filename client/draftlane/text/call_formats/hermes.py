"""Hermes, Qwen and SmolLM3: `<tool_call>{"name": ..., "arguments": ...}</tool_call>`, once for each call."""

from collections.abc import Sequence

from draftlane.text.call_formats.interface import Call, CallFormat, Repeat
from draftlane.text.lark import LarkWriter
from draftlane.text.own_text import Own


class Hermes(CallFormat):
    name = "hermes"
    opener = "<tool_call>"
    closer = "</tool_call>"

    def is_written_by(self, template_text: str) -> bool:
        # Others put XML between the same tags.
        return self.opener in template_text and not any(tag in template_text for tag in ("<function=", "<arg_key>"))

    def calls_rule(self, lark: LarkWriter, call: str, more: Repeat) -> str:
        rest = rf'"\n"? {call} "\n"? {lark.marker(self.closer)}'
        return rest + more(rf'"\n" {lark.marker(self.opener)} {rest}')

    def write(self, calls: Sequence[Call]) -> list[str]:
        pieces = (("\n", Own(self.opener), f"\n{self.as_json(call)}\n", Own(self.closer)) for call in calls)
        return [piece for each in pieces for piece in each][1:]
