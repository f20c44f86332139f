"""A caller's side of the API. It keeps all that arrives, and shares no code with the gateway."""

import asyncio
import contextlib
import json
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec
from msgspec import Struct

from spellproof.protocol.transcript import Transcript
from spellproof.soak.traffic import Request

# A gateway sends something every 50 s, even while a reply waits.
SILENCE_SECONDS = 300.0
# A broken reply goes on record once its miners have signed or timed out, and its gateway is up.
RECEIPT_SECONDS = 90.0
# But a gateway that was killed never records it, so one that answers gets only this long.
UNRECORDED_SECONDS = 10.0

NETWORK_ERRORS = (aiohttp.ClientError, TimeoutError)


class BadReceipt(Exception):
    pass


@dataclass
class Heard:
    """One choice."""

    text: str = ""
    finish: str | None = None
    reasoning: str = ""
    calls: list[list[str]] = field(default_factory=list)  # each a name and its arguments
    token_bytes: list[bytes] = field(default_factory=list)  # from a chat's logprobs
    after_finish: bool = False  # whether more came


@dataclass
class Answer:
    id: str | None = None
    status: int | None = None
    error: str | None = None  # a code
    message: str = ""
    left: bool = False  # the caller did
    choices: defaultdict[int, Heard] = field(default_factory=lambda: defaultdict(Heard))
    usage: dict[str, int] | None = None
    first_token: float | None = None
    seconds: float = 0.0

    @property
    def whole(self) -> bool:
        return not (self.error or self.left)


class Part(Struct, frozen=True):
    choice: int
    miner: str
    miss: str | None
    transcript: Transcript | None


class Receipt(Struct, frozen=True):
    ending: str
    prompt_tokens: int
    completion_tokens: int
    parts: list[Part]


@contextlib.asynccontextmanager
async def session(key: str) -> AsyncIterator[aiohttp.ClientSession]:
    """With no kept connections, a restarted gateway fails only the requests that it should."""
    async with aiohttp.ClientSession(
        headers={"Authorization": f"Bearer {key}"},
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(sock_connect=10, sock_read=SILENCE_SECONDS),
        read_bufsize=2**22,  # an event with 20 logprobs for each of many tokens is one line
    ) as opened:
        yield opened


class Client:
    def __init__(self, http: aiohttp.ClientSession, url: str, model: str) -> None:
        self._http = http
        self._url = url
        self._model = model

    async def ask(self, request: Request) -> Answer:
        answer, began = Answer(), time.monotonic()
        url = f"{self._url}/v1/{'chat/' * request.chat}completions"
        patience = asyncio.timeout(request.leave_after_seconds)
        try:
            async with (
                patience,
                self._http.post(url, json=request.body | {"model": self._model}) as response,
            ):
                answer.status, answer.id = response.status, response.headers.get("X-Request-Id")
                if response.content_type == "text/event-stream":
                    await _read_stream(response, request, answer, began)
                else:
                    _take(json.loads(await response.read()), answer)
        except NETWORK_ERRORS as error:
            answer.left = patience.expired()
            if not answer.left:
                answer.error, answer.message = "connection_failed", str(error) or repr(error)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            answer.error, answer.message = f"unreadable_{answer.status}", repr(error)
        answer.seconds = time.monotonic() - began
        return answer

    async def receipt(self, answer: Answer) -> Receipt | None:
        """A whole reply is on record before its last byte is sent. Others are a little later."""
        deadline, pause = time.monotonic() + RECEIPT_SECONDS, 0.02
        unrecorded = 0.0
        while answer.id and time.monotonic() < deadline:
            with contextlib.suppress(*NETWORK_ERRORS):
                async with self._http.get(f"{self._url}/v1/receipts/{answer.id}") as response:
                    if response.status == 200:
                        return _receipt(await response.read())
                    unrecorded += pause * (response.status == 404)
                    if unrecorded and answer.whole:
                        raise BadReceipt("a reply that was delivered is not on record")
                    if unrecorded > UNRECORDED_SECONDS:
                        return None
            await asyncio.sleep(pause)
            pause = min(2 * pause, 1.0)
        return None


def _receipt(document: bytes) -> Receipt:
    try:
        return msgspec.json.decode(document, type=Receipt)
    except msgspec.DecodeError as error:
        raise BadReceipt(f"a receipt cannot be read: {error}") from None


async def _read_stream(
    response: aiohttp.ClientResponse, request: Request, answer: Answer, began: float
) -> None:
    events = 0
    async for line in response.content:
        if not line.startswith(b"data: "):
            continue
        if line.strip() == b"data: [DONE]":
            return
        _take(json.loads(line.removeprefix(b"data: ")), answer)
        if answer.first_token is None and any(
            each.text or each.reasoning for each in answer.choices.values()
        ):
            answer.first_token = time.monotonic() - began
        if (events := events + 1) == request.leave_after_events and not answer.error:
            answer.left = True
            response.close()
            return
        if request.reading_pause:
            await asyncio.sleep(request.reading_pause)
    answer.error = answer.error or "stream_cut_short"


def _take(document: dict[str, Any], answer: Answer) -> None:
    """A plain reply, or one event of a stream."""
    if error := document.get("error"):
        answer.error, answer.message = str(error["code"]), str(error["message"])
        return
    answer.usage = document.get("usage") or answer.usage
    for choice in document["choices"]:
        heard = answer.choices[choice["index"]]
        heard.after_finish |= heard.finish is not None
        message = choice.get("message") or choice.get("delta") or {}
        heard.text += choice.get("text") or message.get("content") or ""
        heard.reasoning += message.get("reasoning_content") or ""
        for call in message.get("tool_calls") or ():
            if "id" in call:
                heard.calls.append([call["function"]["name"], ""])
            heard.calls[call.get("index", -1)][1] += call["function"]["arguments"]
        heard.finish = heard.finish or choice["finish_reason"]
        entries = (choice.get("logprobs") or {}).get("content") or []
        heard.token_bytes += [bytes(entry["bytes"]) for entry in entries]
