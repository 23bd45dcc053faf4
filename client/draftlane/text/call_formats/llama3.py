"""Llama 3: the whole reply is `{"name": ..., "parameters": ...}`, perhaps after a tag."""

from draftlane.text.call_formats.interface import CallFormat, Repeat, Spell


class Llama3(CallFormat):
    name, opener, needs_opener, separators, arguments_key = "llama3_json", "<|python_tag|>", False, ";", "parameters"

    def is_written_by(self, template_text: str) -> bool:
        return "<|start_header_id|>ipython" in template_text and '"parameters"' in template_text

    def calls_rule(self, spell: Spell, more: Repeat) -> str:
        """Its templates refuse a turn that had several."""
        return "call"
