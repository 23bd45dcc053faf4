"""Phi-4-mini: `<|tool_call|>` and a list of calls. Its template takes the tools as a field of the system message."""

from draftlane.text.call_formats.interface import CallFormat, Repeat, Spell


class Phi4(CallFormat):
    name, opener, closer = "phi4_mini_json", "<|tool_call|>", "<|/tool_call|>"
    preamble = """
        {%- if tools and messages[0].role != "system" -%}
            {%- set messages = [dict(role="system", content="You are a helpful assistant.")] + messages -%}
        {%- endif -%}
        {%- set _own = namespace(messages=[]) -%}
        {%- for message in messages -%}
            {%- set _text -%}
                {{- message.content -}}
                {%- if message.tool_calls -%}
                    <|tool_call|>{{ message.tool_calls | map(attribute="function") | list | tojson }}<|/tool_call|>
                {%- endif -%}
            {%- endset -%}
            {%- set _role = "tool_response" if message.role == "tool" else message.role -%}
            {%- set _tools = tools | map(attribute="function") | list | tojson if tools and loop.first else none -%}
            {%- set _own.messages = _own.messages + [dict(message, role=_role, content=_text, tools=_tools)] -%}
        {%- endfor -%}
        {%- set messages = _own.messages -%}"""

    def is_written_by(self, template_text: str) -> bool:
        return "<|/tool|>" in template_text

    def calls_rule(self, spell: Spell, more: Repeat) -> str:
        return '"[" call' + more('", " call') + f' "]" {spell(self.closer)}'
