"""Phi-4-mini: `<|tool_call|>` and a list of calls, or `functools` and that list."""

from collections.abc import Mapping
from typing import ClassVar

from draftlane.text.call_formats.interface import CallFormat, Repeat
from draftlane.text.lark import LarkWriter


class Phi4(CallFormat):
    name = "phi4_mini_json"
    opener = "<|tool_call|>"
    closer = "<|/tool_call|>"
    bare_starts: ClassVar[Mapping[str, str]] = {"functools[": "["}
    opener_starts_each_call = False
    result_role = "tool_response"
    takes_tools_in_system_turn = True

    def is_written_by(self, template_text: str) -> bool:
        return "<|/tool|>" in template_text

    def calls_rule(self, lark: LarkWriter, call: str, more: Repeat) -> str:
        return f'"[" {call}' + more(f'", " {call}') + f' "]" {lark.marker(self.closer)}'
