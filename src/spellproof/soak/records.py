"""What a soak writes down. Each line is written as it happens, so a killed soak loses nothing."""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from spellproof.audit.verdict import Verdict
from spellproof.host.files import private_folder
from spellproof.protocol.faults import SetupError
from spellproof.protocol.job import Job
from spellproof.validator.operator.tokens import Around

RECORDS = "records.jsonl"
MISSES = "misses.jsonl"  # apart from the rest, to be read by eye


class _Record(Struct, frozen=True, kw_only=True, tag=str.lower, tag_field="record"):
    at: float = field(default_factory=time.time)


class Started(_Record, frozen=True, kw_only=True):
    format: Literal[1] = 1
    settings: dict[str, Any]  # those that were given
    duration: float
    miss_limit: float
    model: str
    release: str
    version: str
    machine: str
    miners: dict[str, str | None]  # by name, each one's cheat
    sees_verdicts: bool


class Healthy(_Record, frozen=True, kw_only=True):
    """The traffic, and the soak's clock, start here."""


class Turned(_Record, frozen=True, kw_only=True):
    """The miner cheats from here on."""

    miner: str


class Asked(_Record, frozen=True, kw_only=True):
    """One request, once it has ended."""

    visit: int
    kind: str
    reply: str | None
    ending: Literal["answered", "cancelled", "refused", "failed"]
    error: str | None = None
    fault: str | None = None  # the injected one that explains the error, or "cheat"
    request: dict[str, Any] | None = None  # kept if it failed, or a miner missed on it
    checked: bool = False
    first_token: float | None = None  # seconds, like the next; none where the caller was slow
    seconds: float | None = None
    prompt_tokens: int = 0
    tokens: int = 0
    failovers: int = 0


class Mismatch(_Record, frozen=True, kw_only=True):
    check: Literal["text", "usage"]
    problem: str
    reply: str | None
    request: dict[str, Any]
    got: str
    expected: str


class Miss(_Record, frozen=True, kw_only=True):
    number: int
    miner: str
    reason: str
    detail: str
    cause: Literal["fault", "cheat", "unexplained"]
    fault: str | None
    reply: str | None  # none for a probe
    job: Job | None  # the request, as the miner got it
    around: Around | None


class Audited(_Record, frozen=True, kw_only=True):
    miner: str
    reply: str | None
    started_at: float
    verdict: Verdict


class Became(_Record, frozen=True, kw_only=True):
    miner: str
    status: str


class Injected(_Record, frozen=True, kw_only=True):
    fault: str
    target: str


class Recovered(_Record, frozen=True, kw_only=True):
    """From the latest fault."""

    fully: bool = True


class Crashed(_Record, frozen=True, kw_only=True):
    process: str
    status: int
    last_line: str


class Sample(_Record, frozen=True, kw_only=True):
    memory: dict[str, tuple[int, int]]  # by name: the process's id, and its resident bytes
    backlog: int | None
    void_note: str | None
    standings: dict[str, str]


class Ended(_Record, frozen=True, kw_only=True):
    how: Literal["completed", "interrupted", "never_healthy"]


Record = (
    Started
    | Healthy
    | Turned
    | Asked
    | Mismatch
    | Miss
    | Audited
    | Became
    | Injected
    | Recovered
    | Crashed
    | Sample
    | Ended
)

_decoder: msgspec.json.Decoder[Record] = msgspec.json.Decoder(Record)


def claim_folder(folder: Path) -> None:
    if (private_folder(folder) / RECORDS).exists():
        raise SetupError(f"{folder} already holds a soak; choose another folder with --out")


def append(folder: Path, record: Record) -> None:
    """The files are private, as they hold prompts."""
    path = folder / (MISSES if isinstance(record, Miss) else RECORDS)
    try:
        with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(msgspec.json.encode(record) + b"\n")
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from None


def read(folder: Path, file: str) -> Iterator[Record]:
    path = folder / file
    if not (folder / RECORDS).is_file():
        raise SetupError(f"{folder} holds no soak: there is no {RECORDS} in it")
    if not path.exists():
        return
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                yield _decoder.decode(line)
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                if line.endswith(b"\n"):  # or it is the last, and was cut short by a kill
                    raise SetupError(f"line {number} of {path} is no record: {error}") from None
