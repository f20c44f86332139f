"""scripts/bench scale: one gateway, hundreds of miners and thousands of streams, on loopback."""

import asyncio
import contextlib
import tempfile
import time
from pathlib import Path

import psutil
import typer
import uvloop

from scripts.benchmarks._callers import Caller, chat_request
from scripts.benchmarks._stage import KEY, Stage, until
from spellproof.host.program import allow_many_sockets
from spellproof.host.registry import FileRegistry, Members, MinerEntry
from spellproof.miner.daemon import Miner
from spellproof.protocol.evidence import ROW_BYTES
from spellproof.protocol.identity import Identity
from spellproof.soak.scripted import ScriptedEngine
from spellproof.validator.store import schema


async def measure(state: Path, miners: int, streams: int, tokens: int, pace: float) -> bool:
    """The miners are real daemons with links of their own, all in this process."""
    async with Stage(state, probe_seconds=1e9) as stage, contextlib.AsyncExitStack() as exits:
        validators = FileRegistry(state / "validators.toml")
        validators.write(Members(validators=(stage.member,)))
        entries, slots = [], -(-streams // miners)
        for number in range(miners):
            engine = ScriptedEngine(stage.release, stage.vocabulary, pace=pace, slots=slots)
            own = {"identity": Identity.generate(), "release": stage.release}
            miner = await exits.enter_async_context(Miner(engine, registry=validators, **own))
            address = miner.identity.address
            entries.append(MinerEntry(name=f"m{number}", address=address, url=miner.url))
            stage.prove(address)
        stage.enlist(*entries)
        gateway = await stage.gateway()
        await stage.await_ready(gateway, miners)
        process = psutil.Process(gateway.child.process.pid)
        linked = process.memory_info().rss
        print(f"{miners} miners linked: {linked / 1e6:.0f} MB")

        callers = [await Caller.connect(gateway.port) for _ in range(streams)]
        began, cpu = time.perf_counter(), sum(process.cpu_times()[:2])
        requests = [chat_request(KEY, tokens, number) for number in range(streams)]
        replies = asyncio.gather(*map(Caller.stream, callers, requests), return_exceptions=True)
        await until(lambda: all(caller.started for caller in callers) or replies.done())
        opened, at_once = process.memory_info().rss, sum((await stage.streams(gateway)).values())
        each = (opened - linked) / streams / 1e3
        print(f"{at_once} streams open at once: {opened / 1e6:.0f} MB, {each:.0f} KB for each")
        peak = opened
        while not replies.done():
            peak = max(peak, process.memory_info().rss)
            await asyncio.sleep(0.2)
        load = (sum(process.cpu_times()[:2]) - cpu) / (time.perf_counter() - began)
        evidence = streams * tokens * ROW_BYTES
        print(f"peak: {peak / 1e6:.0f} MB, with {evidence / 1e6:.0f} MB of evidence")
        errors = sum(isinstance(reply, Exception) for reply in replies.result())
        misses = sum(bool(row.miss) for row in stage.rows(schema.work))
        print(f"{errors} errors, {misses} soft misses, {load:.0%} of one core")
        return at_once == streams and not (errors or misses)


def main(miners: int = 256, streams: int = 4000, tokens: int = 100, pace: float = 4) -> None:
    """Reports the gateway's memory. Exits 1 unless every stream was open at once, and finished."""
    allow_many_sockets()
    with tempfile.TemporaryDirectory() as folder:
        sound = uvloop.run(measure(Path(folder) / "validator", miners, streams, tokens, pace))
    raise typer.Exit(not sound)


if __name__ == "__main__":
    typer.run(main)
