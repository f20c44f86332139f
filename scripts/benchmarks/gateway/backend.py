"""What the peers stand in front of: an OpenAI-style server whose streams step together."""

import asyncio
import json
import sys

import uvloop
from aiohttp import web

from spellproof.host.listener import LOOPBACK
from spellproof.host.settings import DEFAULT_MODEL


def _event(delta: dict, finish: str | None = None) -> bytes:
    chunk = {"id": "chatcmpl-" + "0" * 32, "object": "chat.completion.chunk", "created": 1800000000}
    choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}
    return f"data: {json.dumps(chunk | {'model': DEFAULT_MODEL, 'choices': [choice]})}\n\n".encode()


_WORDS = [_event({"content": f" word{number}"}) for number in range(97)]
_LAST = _event({}, "length") + b"data: [DONE]\n\n"


async def serve(port: int, pace: float) -> None:
    step = asyncio.Event()

    async def complete(request: web.Request) -> web.StreamResponse:
        body = await request.json()
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for position in range(body.get("max_tokens") or body["max_completion_tokens"]):
            await (step.wait() if pace else asyncio.sleep(0))
            await response.write(_WORDS[position % len(_WORDS)])
        await response.write_eof(_LAST)
        return response

    async def health(_: web.Request) -> web.Response:
        return web.json_response({})

    app = web.Application()
    app.add_routes([web.post("/v1/chat/completions", complete), web.get("/health", health)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, LOOPBACK, port, backlog=4096).start()
    loop = asyncio.get_running_loop()
    due = loop.time()
    while True:
        due += 1 / (pace or 1)
        await asyncio.sleep(due - loop.time())
        step.set()
        step.clear()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1]), float(sys.argv[2])))
