"""The answer of `check`, and how a daemon gets it."""

import asyncio
import contextlib
import os
import sys
from typing import Literal

import msgspec
from msgspec import Struct

from spellproof.miner.settings import MinerSettings

CHECK_SETTINGS = ("engine_url", "model", "release", "dtype", "state", "context_length", "threads")


class Stage(Struct, frozen=True):
    name: Literal["tokens", "logprobs", "draws", "masks"]
    agrees: bool
    detail: str  # the first difference, or what was compared
    cause: str = ""


class Fitness(Struct, frozen=True, kw_only=True):
    format: Literal[1] = 1
    engine: str = ""
    passes: bool
    seeded: bool = False  # it draws by the shared rule; otherwise it may take greedy jobs only
    constrains: bool = False  # it masks by the shared rule; otherwise it may take no grammar
    summary: str
    warnings: tuple[str, ...] = ()
    stages: tuple[Stage, ...] = ()


async def quick_check(settings: MinerSettings, url: str) -> Fitness:
    """Runs `check --quick` as a child, which keeps torch and the audit out of the daemon."""
    chosen = settings.model_dump(include={*CHECK_SETTINGS}, exclude_none=True)
    chosen |= {"engine_url": url, "config": os.devnull}  # or it would read the state's own
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in chosen.items()]
    child = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "spellproof.miner", "check", "--quick", "--json", *flags),
        stdin=asyncio.subprocess.DEVNULL,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
        start_new_session=True,
    )
    try:
        answer, complaints = await child.communicate()
    finally:
        with contextlib.suppress(ProcessLookupError):
            child.kill()
    try:
        return msgspec.json.decode(answer, type=Fitness)
    except msgspec.DecodeError:
        last = "".join(complaints.decode(errors="replace").splitlines()[-1:])
        cause = last.removeprefix("error: ") or f"it ended with status {child.returncode}"
        return Fitness(passes=False, summary=f"the check could not run: {cause}")
