"""Mistral: `[TOOL_CALLS]` and a list of calls, or in later models `[TOOL_CALLS]name[ARGS]{...}` for each."""

import hashlib
import re
from collections.abc import Sequence

from draftlane.text.call_formats.interface import Call, CallFormat, Repeat
from draftlane.text.lark import LarkWriter, literal
from draftlane.text.own_text import Own


class MistralList(CallFormat):
    """Mistral's format with a list of calls.

    Both of its formats are read from either kind of model, and only the grammar and the prompt keep to one.
    """

    name = "mistral"
    opener = "[TOOL_CALLS]"
    inner_markers = "[ARGS]", "[CALL_ID]"
    longest_head = 192
    opener_starts_each_call = False

    def is_written_by(self, template_text: str) -> bool:
        return self.opener in template_text and "[ARGS]" not in template_text

    def calls_rule(self, lark: LarkWriter, call: str, more: Repeat) -> str:
        return f'" "? "[" {call}' + more(f'", " {call}') + ' "]"'

    def name_in(self, head: str) -> str:
        return re.sub(r"(\[CALL_ID\]\w*)?(\[ARGS\])?\Z", "", head).strip()

    def new_id(self, digest: str) -> str:
        return digest[:9]

    def id_for_template(self, call_id: str) -> str:
        """Makes an id of nine letters and digits, since Mistral's templates refuse any other kind."""
        is_valid = re.fullmatch("[0-9A-Za-z]{9}", call_id)
        return call_id if is_valid else hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]


class MistralArgs(MistralList):
    opener_starts_each_call = True

    def is_written_by(self, template_text: str) -> bool:
        return self.opener in template_text and "[ARGS]" in template_text

    def calls_rule(self, lark: LarkWriter, call: str, more: Repeat) -> str:
        return call + more(f"{lark.marker(self.opener)} {call}")

    def call_rule(self, lark: LarkWriter, name: str, arguments: str) -> str:
        call_id = f"{lark.marker('[CALL_ID]')} /[0-9A-Za-z]{{9}}/"  # which Mistral Small 3.2 writes
        return f"{literal(name)} ({call_id})? {lark.marker('[ARGS]')} {arguments}"

    def write(self, calls: Sequence[Call]) -> list[str]:
        return [piece for name, arguments in calls for piece in (Own(self.opener), name, Own("[ARGS]"), arguments)]
