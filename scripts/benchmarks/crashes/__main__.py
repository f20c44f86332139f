"""scripts/bench crashes"""

import asyncio
import tempfile
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from scripts.benchmarks._postgres import Postgres
from scripts.benchmarks.crashes.miners import kill_miners
from scripts.benchmarks.crashes.validators import SERVED_WITHIN_SECONDS, kill_validators


class Run(StrEnum):
    SCRIPTED_MINERS = "scripted-miners"
    REAL_MINERS = "real-miners"
    SQLITE = "sqlite"
    POSTGRESQL = "postgresql"


async def measure(run: Run, state: Path) -> bool:
    if run in (Run.SCRIPTED_MINERS, Run.REAL_MINERS):
        real = run is Run.REAL_MINERS
        result = await kill_miners(state, 10 if real else 200, real=real)
        print(f"{run}: {result}", flush=True)
        return result.sound
    postgres = Postgres() if run is Run.POSTGRESQL else None
    try:
        books = await kill_validators(state, 20, postgres)
    finally:
        if postgres:
            postgres.remove()
    print(f"{run}: {books}", flush=True)
    return books.sound and books.slowest_return < SERVED_WITHIN_SECONDS


def main(runs: Annotated[list[Run] | None, typer.Argument(help="Default: all.")] = None) -> None:
    """Sends SIGKILL to real processes under load. Exits 1 if a caller or the books can tell."""
    sound = True
    for run in runs or Run:
        with tempfile.TemporaryDirectory() as folder:
            sound &= asyncio.run(measure(run, Path(folder) / "validator"))
    raise typer.Exit(not sound)


typer.run(main)
