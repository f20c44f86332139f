"""scripts/bench gateway"""

import asyncio
import statistics
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Annotated, NamedTuple

import psutil
import typer
import uvloop

from scripts.benchmarks._callers import Caller, chat_request
from scripts.benchmarks._peers import programs_of
from scripts.benchmarks.gateway.contenders import PEERS, STREAMS, Running, peer, spellproof

TOKENS, PACE = 256, 50
SINGLE_REQUESTS = 200
MERGE_SECONDS = 0.1

Starter = Callable[[int], AbstractAsyncContextManager[Running]]  # from the pace


class Figures(NamedTuple):
    cpu: float  # microseconds for each streamed token
    saturated: float  # tokens a second, when the source writes as fast as it can
    first_token: float  # milliseconds at the median, the source's own time included
    one_token: float  # the same, for a whole reply of one token
    idle: float  # megabytes


def _family(process: psutil.Process) -> list[psutil.Process]:
    return [process, *process.children(recursive=True)]


async def _round(running: Running) -> tuple[float, float]:
    """CPU seconds and wall seconds for each token."""

    def clocks() -> tuple[float, float]:
        return sum(sum(p.cpu_times()[:2]) for p in _family(running.process)), time.perf_counter()

    callers = [await Caller.connect(running.port) for _ in range(STREAMS)]
    requests = [chat_request(running.key, TOKENS, number) for number in range(STREAMS)]
    before = clocks()
    await asyncio.gather(*map(Caller.stream, callers, requests))
    cpu, wall = (end - start for start, end in zip(before, clocks(), strict=True))
    for caller in callers:
        caller.transport.close()
    return cpu / (STREAMS * TOKENS), wall / (STREAMS * TOKENS)


async def _medians(contenders: dict[str, Running], rounds: int) -> dict[str, list[float]]:
    """They take turns, so that they meet one machine."""
    results: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, running in contenders.items():
            results[name].append(await _round(running))
    return {
        name: [*map(statistics.median, zip(*each, strict=True))] for name, each in results.items()
    }


async def _latencies(running: Running) -> list[float]:
    caller, firsts, wholes = await Caller.connect(running.port), [], []
    for number in range(SINGLE_REQUESTS):
        await asyncio.sleep(0.005)
        began = time.perf_counter()
        firsts.append(await caller.stream(chat_request(running.key, 1, number)))
        wholes.append(time.perf_counter() - began)
    caller.transport.close()
    return [1e3 * statistics.median(each) for each in (firsts, wholes)]


@asynccontextmanager
async def _started(starters: dict[str, Starter], pace: int) -> AsyncIterator[dict[str, Running]]:
    async with AsyncExitStack() as exits:
        yield {name: await exits.enter_async_context(go(pace)) for name, go in starters.items()}


async def measure(starters: dict[str, Starter], rounds: int) -> dict[str, Figures]:
    async with _started(starters, PACE) as contenders:
        idle = {
            name: sum(each.memory_info().rss for each in _family(running.process)) / 1e6
            for name, running in contenders.items()
        }
        paced = await _medians(contenders, rounds)
    async with _started(starters, 0) as contenders:
        waits = {name: await _latencies(running) for name, running in contenders.items()}
        flat_out = await _medians(contenders, rounds)
    return {
        name: Figures(1e6 * paced[name][0], 1 / flat_out[name][1], *waits[name], idle[name])
        for name in starters
    }


def main(
    peers: Annotated[
        str, typer.Option(help=f"With commas between, from {', '.join(PEERS)}.")
    ] = "vllm-router,sglang-router",
    rounds: Annotated[int, typer.Option(min=1, help="The median is reported.")] = 15,
) -> None:
    """Streams 256 replies of 256 tokens at 50 tokens a second through each gateway."""
    names = [name for name in peers.split(",") if name and programs_of(PEERS[name].requirement)]
    merging = {f"merging {MERGE_SECONDS:g} s": partial(spellproof, merge_seconds=MERGE_SECONDS)}
    starters = {"spellproof": spellproof} | merging | {name: partial(peer, name) for name in names}
    measured = uvloop.run(measure(starters, rounds))
    header = (
        "µs CPU/token",
        "× spellproof",
        "saturated/s",
        "first token ms",
        "1 token ms",
        "idle MB",
    )
    print(" " * 14, *(f"{title:>15}" for title in header), sep="")
    ours = measured["spellproof"]
    for name, figures in measured.items():
        cells = figures.cpu, figures.cpu / ours.cpu, *figures[1:]
        cells = (f"{cell:>15,.{places}f}" for cell, places in zip(cells, "120220", strict=True))
        print(f"{name:<14}", *cells, sep="", flush=True)


typer.run(main)
