"""Child processes that never outlive their parent."""

import asyncio
import contextlib
import itertools
import logging
import os
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from spellproof.host.program import PARENT_VARIABLE
from spellproof.protocol.faults import SetupError

log = logging.getLogger(__name__)

STOP_SECONDS = 10.0
# A child that keeps dying is started no more often than this.
RESTART_SECONDS = 5.0


@dataclass
class Child:
    """A program that runs as `python -m PACKAGE.PROGRAM ARGUMENTS`.

    It takes no settings from this process's variables, only from its own `variables`.
    """

    name: str
    program: str
    arguments: Sequence[str]
    variables: Mapping[str, str] = field(default_factory=dict)
    log_file: Path | None = None  # by default it shares the parent's output
    package: str = "spellproof"
    process: asyncio.subprocess.Process | None = None

    async def start(self) -> asyncio.subprocess.Process:
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("SPELLPROOF_")}
        with self.log_file.open("ab") if self.log_file else contextlib.nullcontext() as output:
            self.process = await asyncio.create_subprocess_exec(
                # -P keeps modules in the current folder from standing in for installed ones.
                *(sys.executable, "-P", "-m", f"{self.package}.{self.program}", *self.arguments),
                env={**inherited, **self.variables, PARENT_VARIABLE: str(os.getpid())},
                stdin=asyncio.subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # Ctrl-C reaches the parent, which stops them in order
            )
        return self.process

    def send(self, number: signal.Signals) -> None:
        if self.process and self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                self.process.send_signal(number)

    async def stop(self) -> None:
        if self.process:
            self.send(signal.SIGTERM)
            try:
                await asyncio.wait_for(self.process.wait(), STOP_SECONDS)
            except TimeoutError:
                self.send(signal.SIGKILL)
                await self.process.wait()

    async def keep_running(self) -> None:
        """Until cancelled. A `SetupError` of its first start is raised here, as only the operator
        can mend it. Later ones may pass, and must not take the parent down."""
        try:
            for restarts in itertools.count():
                began = time.monotonic()
                status = await (await self.start()).wait()
                if status == 2 and not restarts:
                    cause = self.last_line().removeprefix("error: ") or "see its error above"
                    raise SetupError(f"{self.name} cannot start: {cause}")
                log.error("%s ended with status %d and will start again", self.name, status)
                await asyncio.sleep(max(0.0, began + RESTART_SECONDS - time.monotonic()))
        finally:
            await self.stop()

    def last_line(self) -> str:
        if not (self.log_file and self.log_file.exists()):
            return ""
        with self.log_file.open("rb") as file:
            file.seek(max(0, self.log_file.stat().st_size - 4096))
            return "".join(file.read().decode(errors="replace").strip().splitlines()[-1:])
