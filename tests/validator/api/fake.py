"""The HTTP layer on a loopback port, in front of a service that follows a script."""

import asyncio
import contextlib
import json
from dataclasses import dataclass, field

import aiohttp
import openai

from spellproof.host import listener
from spellproof.protocol import evidence
from spellproof.protocol.faults import CallerError
from spellproof.protocol.job import Token
from spellproof.validator.api.app import make_app
from spellproof.validator.service import Delivery

KEY = "sk-right"
KEY_ID = 7
CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
ORDINARY_ID = 1000


def token(spelling: str | bytes, token_id: int = ORDINARY_ID) -> Token:
    """A token that is its own best alternative, followed by the ids from 100 on."""
    top_ids = [token_id, *range(100, 99 + evidence.TOP)]
    row = evidence.pack([-0.5], [top_ids], [[-0.5 - rank for rank in range(evidence.TOP)]])
    return Token(token_id, spelling.encode() if isinstance(spelling, str) else spelling, row)


END = token("<|im_end|>", 2)


def say(*pieces, finish="stop", choice=0) -> list[Delivery]:
    """One delivery for each piece. A reply that stops by itself gets the end-of-turn token."""
    tokens = [piece if isinstance(piece, Token) else token(piece) for piece in pieces]
    *rest, last = [*tokens, END] if finish == "stop" else tokens
    return [*(Delivery(choice, [each], None) for each in rest), Delivery(choice, [last], finish)]


class FakeService:
    """A script holds deliveries, seconds to wait, events to wait for and errors to raise."""

    def __init__(self):
        self.ready_miners = 2
        self.rooms = {}
        self.script = None  # by default, each choice says "Hi"
        self.on_entering = []
        self.on_leaving = []
        self.orders = []
        self.stops = []
        self.disputes = []
        self.delivered = 0
        self.entered = asyncio.Event()
        self.left = asyncio.Event()

    def room(self, release):
        return self.rooms.get(release, 0)

    async def authenticate(self, secret):
        if secret != KEY:
            raise CallerError("Unknown API key.", status=401, code="invalid_api_key")
        return KEY_ID

    async def receipt(self, key, reply_id):
        if (key, reply_id) not in [(order.key, order.id) for order in self.orders]:
            raise CallerError("No such reply.", status=404, code="not_found")
        return {"id": reply_id}

    @contextlib.asynccontextmanager
    async def serve(self, order):
        for step in self.on_entering:
            await _perform(step)
        self.orders.append(order)
        self.stops, self.delivered = [], 0
        self.entered.set()
        try:
            yield self
        finally:
            self.left.set()
        for step in self.on_leaving:
            await _perform(step)

    async def __aiter__(self):
        choices = range(len(self.orders[-1].choices))
        for step in self.script or [each for i in choices for each in say("Hi", choice=i)]:
            if not isinstance(step, Delivery):
                await _perform(step)
            elif step.choice not in dict(self.stops):
                self.delivered += len(step.tokens)
                yield step

    def bypass(self, take):
        pass

    def stop(self, choice, tokens):
        self.stops.append((choice, tokens))

    def dispute(self, choice, tokens, fault):
        self.disputes.append((choice, tokens))


async def _perform(step):
    if isinstance(step, Exception):
        raise step
    await (step.wait() if isinstance(step, asyncio.Event) else asyncio.sleep(step))


@dataclass
class Heard:
    """One choice, as a caller has it in the end."""

    text: str = ""
    finish: str | None = None
    stop_reason: str | int | None = None
    logprobs: dict = field(default_factory=dict)
    usage: dict | None = None
    deltas: list[str] = field(default_factory=list, compare=False)

    def read(self, choice):
        assert self.finish is None, "a finished choice got more"
        message = choice.get("delta", choice.get("message"))
        if text := choice["text"] if message is None else message.get("content"):
            self.deltas.append(text)
            self.text += text
        for column, entries in (choice["logprobs"] or {}).items():
            self.logprobs.setdefault(column, []).extend(entries or [])
        self.finish, self.stop_reason = choice["finish_reason"], choice.get("stop_reason")


@dataclass
class Api:
    service: FakeService
    http: aiohttp.ClientSession
    url: str

    def client(self, key=KEY, **options):
        return openai.AsyncOpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, **options)

    async def post(self, path=CHAT, **fields):
        request = {"messages": HELLO} if path == CHAT else {"prompt": "Hello"}
        return await self.http.post(path, json=request | fields)

    async def order(self, path=CHAT, **fields):
        """What the service is asked for."""
        response = await self.post(path, **fields)
        assert response.status == 200, await response.text()
        await response.read()
        return self.service.orders[-1]

    async def hear(self, path=CHAT, **fields) -> list[Heard]:
        """Each choice of the streamed reply, which must equal that of the plain one."""
        plain = await (await self.post(path, **fields)).json()
        options = {"stream": True, "stream_options": {"include_usage": True}}
        *chunks, done = await events(await self.post(path, **options, **fields))
        assert done == "[DONE]"
        streamed = _heard(chunks)
        assert streamed == _heard([plain])
        return streamed


def _heard(bodies):
    heard = {}
    for body in bodies:
        for choice in body["choices"]:
            heard.setdefault(choice["index"], Heard(usage=bodies[-1]["usage"])).read(choice)
    return [heard[index] for index in range(len(heard))]


async def events(response) -> list:
    assert response.content_type == "text/event-stream", await response.text()
    *blocks, rest = (await response.read()).decode("ascii").split("\n\n")
    assert rest == ""
    data = [block.removeprefix("data: ") for block in blocks if not block.startswith(":")]
    return [each if each == "[DONE]" else json.loads(each) for each in data]


@contextlib.asynccontextmanager
async def running(*models, patience=None):
    service = FakeService()
    socket = listener.bind(listener.LOOPBACK, 0)
    url = f"http://{listener.LOOPBACK}:{socket.getsockname()[1]}"
    async with (
        listener.serve(make_app(service, models, patience), socket),
        aiohttp.ClientSession(url, headers={"Authorization": f"Bearer {KEY}"}) as http,
    ):
        yield Api(service, http, url)
