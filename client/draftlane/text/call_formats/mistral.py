"""Mistral: `[TOOL_CALLS]` and a list of calls, or in later models `[TOOL_CALLS]name[ARGS]{...}` for each."""

import hashlib
import re

from draftlane.text.call_formats.interface import CallFormat, Repeat, Spell, literal


class MistralList(CallFormat):
    name, opener = "mistral", "[TOOL_CALLS]"

    def is_written_by(self, template_text: str) -> bool:
        return self.opener in template_text and "[ARGS]" not in template_text

    def calls_rule(self, spell: Spell, more: Repeat) -> str:
        return '" "? "[" call' + more('", " call') + ' "]"'

    def new_id(self, digest: str) -> str:
        return digest[:9]

    def id_for_template(self, call_id: str) -> str:
        """Its templates refuse any other kind."""
        is_valid = re.fullmatch("[0-9A-Za-z]{9}", call_id)
        return call_id if is_valid else hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]


class MistralArgs(MistralList):
    inner_markers, json_starts, longest_head = ("[ARGS]", "[CALL_ID]"), "{", 192

    def is_written_by(self, template_text: str) -> bool:
        return self.opener in template_text and "[ARGS]" in template_text

    def calls_rule(self, spell: Spell, more: Repeat) -> str:
        return "call" + more(f"{spell(self.opener)} call")

    def call_rule(self, spell: Spell, name: str, arguments: str) -> str:
        return f"{literal(name)} {spell('[ARGS]')} {arguments}"

    def read(self, head: str, value: str) -> list[tuple[str, str]]:
        if not (found := re.fullmatch(r"(.+?)(\[CALL_ID\]\w*)?\[ARGS\]", head.strip())):
            raise ValueError("not a call")
        return [(found[1], value)]
