"""A client of one vLLM server."""

import asyncio
import contextlib
import os
from collections.abc import AsyncGenerator, AsyncIterator
from functools import cached_property
from typing import Annotated, Any, TypeVar

import aiohttp
import msgspec
from msgspec import Meta, Struct
from prometheus_client.parser import text_string_to_metric_families

from spellproof.miner.engine import EngineError
from spellproof.miner.vllm import completions
from spellproof.protocol.grammar import Grammars
from spellproof.protocol.job import Job, Token
from spellproof.protocol.messages import MAX_FRAME_BYTES
from spellproof.protocol.release import Release
from spellproof.protocol.vocabulary import Vocabulary

# vLLM reads its key from the same variable.
KEY_VARIABLE = "VLLM_API_KEY"

# For requests that run no model. It is within the 15 s of silence that a validator allows.
ANSWER_SECONDS = 5.0
# vLLM closes a connection after 5 idle seconds, which must not cross a new request.
_IDLE_SECONDS = 2.0

_T = TypeVar("_T")


class Rejection(EngineError):
    """The server works, and turned this request down."""


class Model(Struct, frozen=True):
    id: str
    max_model_len: Annotated[int, Meta(ge=2)]


class _Models(Struct):
    data: Annotated[list[Model], Meta(min_length=1)]  # adapters follow the base model


class _Tokenized(Struct):
    tokens: list[int]


class Server:
    """Every failure is an `EngineError`."""

    def __init__(self, url: str, release: Release, vocabulary: Vocabulary) -> None:
        self.url = url
        self._release = release
        self._spellings = vocabulary.spellings
        self._grammars = Grammars(vocabulary.tokenizer_json, release)

    async def model(self) -> Model:
        return (await self._ask(_Models, "GET", "/v1/models")).data[0]

    async def require_health(self) -> None:
        async with self._request("GET", "/health"):
            pass

    async def tokenize(self, text: str) -> list[int]:
        body = {"prompt": text, "add_special_tokens": False}
        return (await self._ask(_Tokenized, "POST", "/tokenize", body)).tokens

    async def cache_dtype(self) -> str | None:
        """The value of `--kv-cache-dtype`, if the server's metrics tell it."""
        with contextlib.suppress(EngineError, ValueError):
            async with self._request("GET", "/metrics") as response:
                for family in text_string_to_metric_families(await response.text()):
                    if family.name == "vllm:cache_config_info" and family.samples:
                        return family.samples[0].labels.get("cache_dtype")
        return None

    async def generate(self, job: Job) -> AsyncGenerator[Token, None]:
        """Closing the generator closes the connection, which is how vLLM hears of a cancel."""
        written = [*job.resumed_ids]
        try:
            async with contextlib.aclosing(self._stream(job)) as tokens:
                async for token in tokens:
                    written.append(token.id)
                    yield token
        except EngineError:
            # vLLM fails a request whose grammar outgrows its parser. The shared rule ends the turn.
            if not job.sampling.grammar:
                raise
            if not await asyncio.to_thread(self._gives_up, job, written):
                raise
            yield completions.only_token(self._release.grammar_end_id, self._spellings)

    def _gives_up(self, job: Job, written: list[int]) -> bool:
        return bool(self._grammars.cursor(job.sampling.grammar, written, strict=True).failure)

    async def _stream(self, job: Job) -> AsyncGenerator[Token, None]:
        stop_ids, room = job.stop_ids(self._release), job.room
        body = completions.request(job, self._release)
        async with self._request("POST", "/v1/completions", body, seconds=None) as response:
            async for line in response.content:
                field, _, event = line.partition(b":")
                if field != b"data" or event.strip() == b"[DONE]":
                    continue
                for token in completions.tokens_of(event, job, self._spellings):
                    yield token
                    room -= 1
                    if not room or token.id in stop_ids:
                        return
        raise EngineError(
            f"the server ended the reply after {job.room - room} of {job.room} tokens"
        )

    async def close(self) -> None:
        await self._session.close()

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        key = os.environ.get(KEY_VARIABLE)
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS),
            headers={"Authorization": f"Bearer {key}"} if key else None,
            read_bufsize=MAX_FRAME_BYTES,  # the first event repeats the prompt, on one line
        )

    async def _ask(self, kind: type[_T], method: str, path: str, body: Any = None) -> _T:
        async with self._request(method, path, body) as response:
            try:
                return msgspec.json.decode(await response.read(), type=kind)
            except msgspec.DecodeError as error:
                raise Rejection(f"{path} does not answer as vLLM does: {error}") from None

    @contextlib.asynccontextmanager
    async def _request(
        self, method: str, path: str, body: Any = None, seconds: float | None = ANSWER_SECONDS
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        timeout = aiohttp.ClientTimeout(total=seconds, sock_connect=ANSWER_SECONDS)
        try:
            async with self._session.request(
                method, self.url + path, json=body, timeout=timeout, allow_redirects=False
            ) as response:
                if response.status != 200:
                    raise await _refusal(path, response)
                yield response
        except TimeoutError:
            raise EngineError(f"{path} gave no answer in {ANSWER_SECONDS:g} s") from None
        except aiohttp.ClientConnectorError as error:
            # These messages can reach a validator, so they leave out the server's address.
            raise EngineError(f"cannot connect ({type(error.os_error).__name__})") from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
            raise EngineError(f"the connection broke ({type(error).__name__})") from None


async def _refusal(path: str, response: aiohttp.ClientResponse) -> EngineError:
    if response.status == 401:
        return Rejection(f"the server wants its API key; set {KEY_VARIABLE}")
    said = (await response.content.read(300)).decode(errors="replace")
    kind = Rejection if response.status < 500 else EngineError
    return kind(f"{path} answered {response.status} {said}".strip())
