"""Hermes and Qwen: `<tool_call>{"name": ..., "arguments": ...}</tool_call>`, once for each call."""

from draftlane.text.call_formats.interface import CallFormat, Repeat, Spell


class Hermes(CallFormat):
    name, opener, closer = "hermes", "<tool_call>", "</tool_call>"

    def is_written_by(self, template_text: str) -> bool:
        # Others put XML between the same tags.
        return self.opener in template_text and not any(tag in template_text for tag in ("<function=", "<arg_key>"))

    def calls_rule(self, spell: Spell, more: Repeat) -> str:
        rest = rf'"\n" call "\n" {spell(self.closer)}'
        return rest + more(rf'"\n" {spell(self.opener)} {rest}')
