"""Llama 3: `{"name": ..., "parameters": ...}`, most often as the whole reply, and perhaps after a tag."""

from collections.abc import Mapping, Sequence
from typing import ClassVar

from draftlane.text.call_formats.interface import Call, CallFormat, Repeat
from draftlane.text.lark import LarkWriter


class Llama3(CallFormat):
    name = "llama3_json"
    opener = "<|python_tag|>"
    bare_starts: ClassVar[Mapping[str, str]] = {'{"name":': '{"name":'}
    needs_opener = False
    separators = ";"
    arguments_key = "parameters"

    def is_written_by(self, template_text: str) -> bool:
        return "<|start_header_id|>ipython" in template_text and '"parameters"' in template_text

    def calls_rule(self, lark: LarkWriter, call: str, more: Repeat) -> str:
        """Allows only one call, since Llama's templates can show no more in a turn."""
        return call

    def write(self, calls: Sequence[Call]) -> list[str]:
        return ["; ".join(map(self.as_json, calls))]
