"""Prints a row of milliseconds: the first time, and the median of the times after it."""

import statistics
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable

import aiohttp

REPEATS = 7


def row(name: str, first: float, *later: float) -> None:
    median = f"{1e3 * statistics.median(later):>10,.1f}" if later else ""
    print(f"{name:<48}{1e3 * first:>10,.1f}{median}", flush=True)


async def time_request(name: str, send: Callable[[], Awaitable[aiohttp.ClientResponse]]) -> None:
    seconds = []
    for _ in range(1 + REPEATS):
        began = time.perf_counter()
        async with await send() as reply:
            content = await reply.read()
        seconds.append(time.perf_counter() - began)
        if reply.status != 200:
            sys.exit(f"{name}: {content[:300]!r}")
    row(name, *seconds)


def time_command(name: str, program: str, *arguments: object) -> None:
    command = [sys.executable, "-m", f"spellproof.{program}", *map(str, arguments)]
    began = time.perf_counter()
    run = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, check=False)
    if run.returncode:
        sys.exit(f"{name}: exit {run.returncode}: {run.stderr[-300:]!r}")
    row(name, time.perf_counter() - began)
