"""A real gateway and target, whose model writes whatever a test says. Any grammar must still allow that."""

import json
from contextlib import asynccontextmanager

from draftlane import Policy
from tests.support.formats import save_chat_model, tokenizer
from tests.support.gateway import CHAT, HELLO, serving
from tests.support.models import EOS


class Scripted:
    def __init__(self, gateway, target):
        self.gateway = gateway
        self.tokenizer = tokenizer()
        self.last_prompt = ""
        self._script = []
        target.intercept = self._say_the_next_token

    def _say_the_next_token(self, request, context, answer):
        reply = answer(request, context)
        for window, verdict in zip(request.windows, reply.verdicts, strict=True):
            if window.lane.position == 0:
                self.last_prompt = self.tokenizer.decode(list(window.lane.tokens), skip_special_tokens=False)
            if verdict.tokens:
                place = window.lane.position + len(window.lane.tokens) - window.lane.prompt_length
                verdict.tokens[:] = self._script[place : place + 1] or [EOS]
        return reply

    async def ask(self, text, **body):
        """The status and the body of the answer to a chat, in which the model writes this text."""
        self._script = self.tokenizer.encode(text).ids
        return await self.gateway.call("POST", CHAT, json={"messages": HELLO, "draft": False, **body})

    async def stream(self, text, **body):
        self._script = self.tokenizer.encode(text).ids
        async with self.gateway.http.post(CHAT, json={"messages": HELLO, "stream": True, **body}) as response:
            return await response.text()

    async def reply(self, text, **body):
        """The thinking, the content and the calls."""
        status, whole = await self.ask(text, **body)
        assert status == 200, whole
        message = whole["choices"][0]["message"]
        functions = [call["function"] for call in message.get("tool_calls", ())]
        calls = [(each["name"], json.loads(each["arguments"])) for each in functions]
        return message.get("reasoning") or "", message["content"] or "", calls

    async def prompt(self, **body):
        status, whole = await self.ask("", return_token_ids=True, max_tokens=1, **body)
        assert status == 200, whole
        return self.tokenizer.decode(whole["prompt_token_ids"], skip_special_tokens=False)


@asynccontextmanager
async def scripted(cluster, folder, template):
    target = cluster.target(save_chat_model(folder, template))
    async with serving([target], policy=Policy("fixed", 0)) as gateway:
        yield Scripted(gateway, target)


def tool(name="f", strict=False, **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


def json_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
