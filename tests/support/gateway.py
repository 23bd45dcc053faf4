"""A gateway on a real socket: in this process, or as the installed command."""

import asyncio
import json
import threading
from contextlib import asynccontextmanager

import aiohttp
import anthropic
import openai
from prometheus_client.parser import text_string_to_metric_families

from draftlane import Policy
from draftlane.engine.engine import Engine
from draftlane.engine.router import EngineOptions
from draftlane.gateway.admission import Admission, Limits
from draftlane.gateway.auth import Auth
from draftlane.gateway.server import HttpServer, listen
from draftlane.rpc.transport import Transport
from tests.support.command import Command

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
HELLO = [{"role": "user", "content": "Hello"}]


def bearing(key):
    return {"Authorization": f"Bearer {key}"}


class Client:
    def __init__(self, url):
        self.url = url
        self.http = aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0))

    async def __aenter__(self):
        return self

    async def __aexit__(self, *error):
        await self.http.close()

    def openai(self, key="none"):
        transport = openai.DefaultAsyncHttpxClient(trust_env=False)
        return openai.AsyncOpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, http_client=transport)

    def anthropic(self, key="none"):
        transport = anthropic.DefaultAsyncHttpxClient(trust_env=False)
        return anthropic.AsyncAnthropic(base_url=self.url, api_key=key, max_retries=0, http_client=transport)

    async def call(self, method, path, **options):
        async with self.http.request(method, path, **options) as response:
            return response.status, await response.json()

    async def post(self, path, **body):
        status, reply = await self.call("POST", path, json=body)
        assert status == 200, reply
        return reply

    async def events(self, path, **body):
        async with self.http.post(path, json=body | {"stream": True}) as response:
            assert response.status == 200, await response.text()
            *events, done, rest = (await response.text()).split("\n\n")
        assert (done, rest) == ("data: [DONE]", "")
        return [json.loads(event.removeprefix("data: ")) for event in events if not event.startswith(":")]

    async def named_events(self, path, headers=None, **body):
        """The events of a response or a message, each of which must be named by its type."""
        async with self.http.post(path, json=body | {"stream": True}, headers=headers) as response:
            assert response.status == 200, await response.text()
            *events, rest = (await response.text()).split("\n\n")
        pairs = [event.split("\ndata: ") for event in events if not event.startswith(":")]
        found = [json.loads(data) for _, data in pairs]
        assert ([name for name, _ in pairs], rest) == ([f"event: {each['type']}" for each in found], "")
        return found

    async def status(self):
        return (await self.call("GET", "/admin/status"))[1]

    @asynccontextmanager
    async def kept_busy(self, **body):
        """Repeats a completion meanwhile, for a state that lasts only while requests run."""
        is_wanted = True

        async def repeat():
            while is_wanted:
                await self.post(COMPLETIONS, **body)

        repeating = asyncio.create_task(repeat())
        try:
            yield
        finally:
            is_wanted = False
            await repeating

    async def status_until(self, condition, seconds=30):
        async with asyncio.timeout(seconds):
            while not condition(status := await self.status()):
                await asyncio.sleep(0.02)
        return status

    async def health_until(self, code):
        async with asyncio.timeout(30):
            while (reply := await self.call("GET", "/health"))[0] != code:
                await asyncio.sleep(0.02)
        return reply[1]

    async def samples(self):
        async with self.http.get("/metrics") as response:
            return [s for family in text_string_to_metric_families(await response.text()) for s in family.samples]

    async def metric(self, name):
        return sum(found) if (found := [s.value for s in await self.samples() if s.name == name]) else None


@asynccontextmanager
async def serving(
    targets,
    drafters=(),
    *,
    policy=None,
    name="tiny",
    other_names=(),
    patience=30,
    keys=None,
    admin_key=None,
    policies=None,
    sharing="tenant",
    api=None,
    listener=None,
    learner=None,
    **limits,
):
    """Services are nodes or addresses. `keys` maps each API key to its name."""
    names = [name, *other_names] if name else []
    engine = Engine(
        Transport(),
        EngineOptions(policy=policy or Policy("fixed"), patience=patience, served_names=names, learner=learner),
    )
    await engine.start(
        *([getattr(each, "address", each) for each in role] for role in (targets, drafters)), strict=False
    )
    admission = Admission(engine, Limits(**limits))
    auth = Auth(keys, admin_key, policies)
    server = HttpServer(admission, auth, listener or listen("127.0.0.1", 0), sharing=sharing, api=api)
    async with server.running(), Client(server.url) as client:
        client.admission = admission
        client.auth = auth
        yield client


class Daemon(Command):
    """A command that serves. Its log is read as it comes, or it would block on a full pipe."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.lines = []
        self._settled = threading.Event()
        self._reader = threading.Thread(target=self._read)
        self._reader.start()

    def _read(self):
        for line in self.process.stderr:
            self.lines.append(line)
            if '"event": "ready"' in line:
                self._settled.set()
        self._settled.set()

    async def ready(self):
        await asyncio.to_thread(self._settled.wait, 200)
        found = [json.loads(line) for line in self.lines if '"event": "ready"' in line]
        assert found, self.lines
        return found[0]

    async def exit_code(self):
        code = await asyncio.to_thread(self.process.wait, 60)
        self._reader.join()
        return code

    def kill(self):
        self.process.kill()
        self.process.wait()


async def run_beside(*arguments, **options):
    """Runs a command without blocking the event loop that it may be talking to."""
    return await asyncio.to_thread(Command(*arguments, **options).finish)
