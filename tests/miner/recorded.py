"""Exchanges with a real vLLM server, played back on loopback.

To record those of a full check, after the shipped vectors or the requests have changed:

    python -m tests.miner.recorded URL NAME
"""

import asyncio
import contextlib
import gzip
import json
import sys
from pathlib import Path

import aiohttp
from aiohttp import web

from spellproof.host.listener import LOOPBACK, bind, serve

FOLDER = Path(__file__).parents[1] / "data" / "vllm"


def exchanges(name: str) -> list[dict]:
    lines = gzip.decompress((FOLDER / f"{name}.jsonl.gz").read_bytes()).splitlines()
    return [json.loads(line) for line in lines]


@contextlib.asynccontextmanager
async def served(handler, port: int = 0):
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", handler)
    with bind(LOOPBACK, port) as listener:
        async with serve(app, listener):
            yield f"http://{LOOPBACK}:{listener.getsockname()[1]}"


def playing(recording: list[dict]):
    """Answers only the very requests that the real server was sent."""

    async def answer(request: web.Request) -> web.Response:
        asked = request.path, await _body(request)
        for exchange in recording:
            if (exchange["path"], exchange["request"]) == asked:
                return web.Response(status=exchange["status"], text=exchange["response"])
        return web.Response(status=400, text="this request was not recorded")

    return served(answer)


async def _body(request: web.Request):
    return await request.json() if request.can_read_body else None


async def _record(url: str, name: str) -> None:
    recording = []

    async def relay(request: web.Request) -> web.Response:
        body = await _body(request)
        async with aiohttp.request(request.method, url + request.path, json=body) as response:
            status, text = response.status, await response.text()
        if request.path == "/metrics":
            text = "".join(line for line in text.splitlines(True) if "cache_config" in line)
        text = text.replace(str(Path.home()), "~")
        exchange = {"path": request.path, "request": body, "status": status, "response": text}
        recording.append(json.dumps(exchange) + "\n")
        return web.Response(status=status, text=text)

    async with served(relay) as proxy, aiohttp.request("GET", f"{proxy}/health"):
        command = ("-m", "spellproof.miner", "check", "--engine-url", proxy)
        await (await asyncio.create_subprocess_exec(sys.executable, *command)).wait()
    packed = gzip.compress("".join(recording).encode(), mtime=0)
    await asyncio.to_thread((FOLDER / f"{name}.jsonl.gz").write_bytes, packed)


if __name__ == "__main__":
    asyncio.run(_record(*sys.argv[1:]))
