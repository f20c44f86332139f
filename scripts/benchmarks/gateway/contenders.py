"""Starts each gateway in front of a source that writes `pace` tokens a second in each stream."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from scripts.benchmarks._callers import Caller, chat_request
from scripts.benchmarks._peers import programs_of
from scripts.benchmarks._stage import KEY, Stage
from spellproof.host.listener import LOOPBACK, free_port
from spellproof.host.settings import DEFAULT_MODEL

STREAMS = 256
_LITELLM_KEY = "sk-bench"


class Running(NamedTuple):
    port: int
    key: str
    process: psutil.Process


class Peer(NamedTuple):
    requirement: str
    command: Callable[[str, Path], list[str]]  # from the source's URL and a scratch folder


def _router(*program: str) -> Callable[[str, Path], list[str]]:
    return lambda source, _: [
        *program,
        *("--worker-urls", source, "--policy", "round_robin", "--log-level", "error"),
        *("--prometheus-host", LOOPBACK, "--prometheus-port", str(free_port())),
    ]


def _litellm(source: str, folder: Path) -> list[str]:
    target = {"model": "openai/m", "api_base": f"{source}/v1", "api_key": "none"}
    models = [{"model_name": DEFAULT_MODEL, "litellm_params": target}]
    (config := folder / "litellm.yaml").write_text(json.dumps({"model_list": models}))
    return ["litellm", "--config", str(config)]


PEERS = {
    "vllm-router": Peer("vllm-router==0.1.17", _router("vllm-router")),
    "sglang-router": Peer(
        "sglang-router==0.3.2", _router("python", "-m", "sglang_router.launch_router")
    ),
    "litellm": Peer("litellm[proxy]==1.115.1", _litellm),
}


@contextlib.asynccontextmanager
async def spellproof(pace: int, merge_seconds: float = 0) -> AsyncIterator[Running]:
    """With TLS, spelling, stops, receipts and the store all on."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {"probe_seconds": 1e9, "merge_seconds": merge_seconds}
        async with Stage(Path(folder) / "validator", **settings) as stage:
            miner = await stage.miner("--scripted", f"--pace={pace}", f"--slots={STREAMS}")
            stage.prove(stage.addresses[miner.name], passes=200)
            gateway = await stage.gateway()
            await stage.await_ready(gateway, 1)
            yield Running(gateway.port, KEY, psutil.Process(gateway.child.process.pid))


@contextlib.asynccontextmanager
async def peer(name: str, pace: int) -> AsyncIterator[Running]:
    source, port = free_port(), free_port()
    with tempfile.TemporaryDirectory() as folder:
        program, *arguments = PEERS[name].command(f"http://{LOOPBACK}:{source}", Path(folder))
        command = [programs_of(PEERS[name].requirement) / program, *arguments]
        backend = [sys.executable, "-m", "scripts.benchmarks.gateway.backend", source, pace]
        with _running(backend):
            await _serves(source)
            with _running([*command, "--host", LOOPBACK, "--port", port]) as process:
                await _serves(port)
                yield Running(port, _LITELLM_KEY, process)


@contextlib.contextmanager
def _running(command: list[object]) -> Iterator[psutil.Popen]:
    offline = {"LITELLM_MASTER_KEY": _LITELLM_KEY, "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = psutil.Popen([*map(str, command)], env=os.environ | offline, **quiet)
    try:
        yield process
    finally:
        for each in (*process.children(recursive=True), process):
            each.kill()
        process.wait()


async def _serves(port: int) -> None:
    async with asyncio.timeout(120):
        while True:
            with contextlib.suppress(OSError, RuntimeError):
                caller = await Caller.connect(port)
                with contextlib.closing(caller.transport):
                    await caller.stream(chat_request(_LITELLM_KEY, 1, 0))
                    return
            await asyncio.sleep(0.2)
