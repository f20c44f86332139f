"""scripts/bench wide"""

import tempfile
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
import uvloop

from scripts.benchmarks.wide.clock import time_command
from scripts.benchmarks.wide.files import time_audits, time_reports
from scripts.benchmarks.wide.operator import time_operator
from scripts.benchmarks.wide.requests import time_requests, time_streams


class Part(StrEnum):
    REQUESTS = "requests"
    STREAMS = "streams"
    HELP = "help"
    OPERATOR = "operator"
    REPORTS = "reports"
    AUDITS = "audits"


def main(parts: Annotated[list[Part] | None, typer.Argument(help="Default: all.")] = None) -> None:
    """Prints milliseconds for each feature, the first time and after."""
    print(f"{'':<48}{'first':>10}{'median':>10}")
    for part in parts or Part:
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            match part:
                case Part.REQUESTS:
                    uvloop.run(time_requests(folder / "validator"))
                case Part.STREAMS:
                    uvloop.run(time_streams(folder / "validator"))
                case Part.HELP:
                    for program in ("validator", "miner", "soak"):
                        time_command(f"spellproof-{program} --help", program, "--help")
                case Part.OPERATOR:
                    for requests in (1000, 1_000_000):
                        uvloop.run(time_operator(folder / str(requests), requests))
                case Part.REPORTS:
                    time_reports(folder)
                case Part.AUDITS:
                    time_audits(folder)


if __name__ == "__main__":
    typer.run(main)
