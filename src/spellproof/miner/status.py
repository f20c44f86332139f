"""What a miner knows of its own standing, kept in its state folder for its operator."""

import math
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

import msgspec
import psutil
from msgspec import Struct
from msgspec.structs import replace

from spellproof.host.files import read_text, write_private
from spellproof.host.logs import printable
from spellproof.protocol.faults import SetupError
from spellproof.protocol.messages import Report

_FILE = "status.json"
_NO_TIME = -1e18  # before any calendar


class View(Struct, frozen=True):
    """One validator: its links, and the last that it said about this miner."""

    name: str
    address: str
    links: int
    slots: int
    reported_at: float | None  # Unix time
    report: Report | None


class Status(Struct, frozen=True, kw_only=True):
    format: Literal[1] = 1
    state: Literal["serving", "draining", "stopped"]
    pid: int
    started_at: float  # of the process, which tells it from a later one with the same id
    address: str
    url: str
    model: str
    release: str
    validators: list[View]
    engines: list[str] = []  # how each vLLM server is


def storable(report: Report) -> Report:
    """JSON has no NaN or infinity, and a validator can send any number as a time."""
    misses = [
        miss if math.isfinite(miss.at) else replace(miss, at=_NO_TIME) for miss in report.misses
    ]
    return replace(report, misses=misses)


def write_status(state: Path, status: Status) -> None:
    write_private(state / _FILE, msgspec.json.encode(status))


def read_status(state: Path) -> Status:
    """The last status, as "stopped" if the daemon died before it could say so."""
    path = state / _FILE
    if not path.exists():
        raise SetupError(f"no miner has run with the state folder {state}; pass its --state")
    try:
        status = msgspec.json.decode(read_text(path), type=Status)
    except msgspec.DecodeError as error:
        raise SetupError(f"{path} is not a miner's status: {error}") from None
    if _is_running(status):
        return status
    views = [replace(view, links=0, slots=0) for view in status.validators]
    return replace(status, state="stopped", validators=views, engines=[])


def _is_running(status: Status) -> bool:
    try:
        process = psutil.Process(status.pid)
        # The start time is derived from the clock, which may have been adjusted since.
        same = abs(process.create_time() - status.started_at) < 5
        return same and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def render(status: Status) -> str:
    lines = [
        f"Miner    {status.address}",
        f"State    {status.state}" + (f" at {status.url}" if status.state != "stopped" else ""),
        f"Release  {status.release} ({status.model})",
        *(f"Engine   {note}" for note in status.engines),
    ]
    for view in status.validators:
        lines += ["", *_describe(view)]
    if not status.validators:
        lines += ["", "The registry lists no validator."]
    return "\n".join(map(printable, lines))


def _describe(view: View) -> Iterator[str]:
    yield f"Validator {view.name} ({view.address[:16]})"
    yield f"  Links        {view.links}" + (f", with {view.slots} slots" if view.links else "")
    if view.report is None or view.reported_at is None:
        yield "  Standing     not reported yet"
        return
    report = view.report
    yield f"  Standing     {report.standing}, as of {_time(view.reported_at)}"
    if report.explanation:
        yield f"               {report.explanation}"
    settled, unsettled = report.settled_pay / 1e6, report.unsettled_pay / 1e6
    yield f"  Pay          {settled:.6f} credits settled, {unsettled:.6f} unsettled"
    yield f"  Soft misses  {len(report.misses) or 'none'} recent"
    for miss in report.misses:
        yield f"    {_time(miss.at)}  {miss.reason}: {miss.detail}"


def _time(at: float) -> str:
    try:
        return f"{datetime.fromtimestamp(at, UTC):%Y-%m-%d %H:%M:%S} UTC"
    except (ValueError, OverflowError, OSError):
        return "an unknown time"
