"""Replies over HTTP, from a scripted miner."""

import asyncio
import sys
import time
from functools import partial
from pathlib import Path

import psutil

from scripts.benchmarks._stage import ROOT, Stage
from scripts.benchmarks.wide.clock import row, time_request
from spellproof.host.settings import DEFAULT_MODEL

_TEMPLATE = ROOT / "docs" / "examples" / "hermes.jinja"
_SENTENCE = "The tide came in over the flats, and the boats swung round on their moorings. "


def _chat(content: str = "Name a river.", **fields: object) -> dict[str, object]:
    messages = [{"role": "user", "content": content}]
    return {"model": DEFAULT_MODEL, "messages": messages, "max_tokens": 16} | fields


def _object(properties: int) -> dict[str, object]:
    fields = {f"field_{number}": {"type": "integer"} for number in range(properties)}
    return {"type": "object", "properties": fields, "required": list(fields)}


def _tools(count: int) -> list[object]:
    functions = ({"name": f"tool_{number}", "parameters": _object(2)} for number in range(count))
    return [{"type": "function", "function": function} for function in functions]


def _format(schema: dict[str, object]) -> dict[str, object]:
    return {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}


_LOGPROBS = {"logprobs": True, "top_logprobs": 20}
REQUESTS = {
    "one token": _chat(max_tokens=1),
    "plain, 16 tokens": _chat(),
    "plain, 2,000 tokens": _chat(max_tokens=2000),
    "streamed, 2,000 tokens": _chat(max_tokens=2000, stream=True),
    "top-20 logprobs, 16 tokens": _chat(**_LOGPROBS),
    "top-20 logprobs, 2,000 tokens": _chat(max_tokens=2000, **_LOGPROBS),
    "n=4": _chat(n=4),
    "n=64": _chat(n=64),
    "100 stops, 2,000 tokens": _chat(max_tokens=2000, stop=[f" end {n}." for n in range(100)]),
    "7,900-token prompt": _chat(_SENTENCE * 415),
    "1 tool": _chat(tools=_tools(1)),
    "64 tools": _chat(tools=_tools(64)),
    "schema of 2 fields": _chat(response_format=_format(_object(2))),
    "schema of 200 fields": _chat(response_format=_format(_object(200))),
}

STREAMS, TOKENS, PACE = 64, 256, 50
_SENTENCES = {"type": "array", "items": {"type": "string"}, "minItems": TOKENS}
STREAMED = {
    "text": {},
    "top-20 logprobs": _LOGPROBS,
    "tools on offer": {"tools": _tools(2)},
    "a schema": {"response_format": _format(_SENTENCES)},
}


async def time_streams(state: Path) -> None:
    """The gateway's CPU time for 1,000 tokens of many open streams."""

    async def stream(body: dict[str, object]) -> None:
        async with stage.client.post(f"{gateway.url}/v1/chat/completions", json=body) as reply:
            if b'"finish_reason":"length"' not in (content := await reply.read()):
                sys.exit(f"a stream ended early: {content[-300:]!r}")

    async def cost(fields: dict[str, object]) -> float:
        before = sum(process.cpu_times()[:2])
        body = _chat(max_tokens=TOKENS, stream=True, **fields)
        await asyncio.gather(*(stream(body) for _ in range(STREAMS)))
        return (sum(process.cpu_times()[:2]) - before) * 1000 / (STREAMS * TOKENS)

    async with Stage(state, probe_seconds=1e9, chat_template=_TEMPLATE) as stage:
        await stage.miner("--scripted", f"--pace={PACE}", f"--slots={STREAMS}", proven=True)
        gateway = await stage.gateway()
        await stage.await_ready(gateway, 1)
        process = psutil.Process(gateway.child.process.pid)
        for name, fields in STREAMED.items():
            row(f"CPU for 1,000 tokens, {name}", *[await cost(fields) for _ in range(4)])


async def time_requests(state: Path) -> None:
    async with Stage(state, probe_seconds=1e9, chat_template=_TEMPLATE) as stage:
        await stage.miner("--scripted", "--pace=0", "--slots=64", proven=True)
        await asyncio.sleep(3)
        began, gateway = time.perf_counter(), await stage.gateway()
        await stage.await_ready(gateway, 1)
        row("gateway start, to /health", time.perf_counter() - began)
        url = f"{gateway.url}/v1/chat/completions"
        for name, body in REQUESTS.items():
            await time_request(name, partial(stage.client.post, url, json=body))
