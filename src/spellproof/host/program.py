"""The shell that every command runs in: one way to fail, and one way to stop."""

import asyncio
import contextlib
import ctypes
import gc
import os
import resource
import signal
import sys
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
import uvloop

from spellproof.host.logs import printable
from spellproof.protocol.faults import SetupError

# Set for a child process, to the id of the parent that it must not outlive.
PARENT_VARIABLE = "SPELLPROOF_PARENT_PID"

# Python's 700 is less than one engine step makes, so most of a step would outlive a collection.
_OBJECTS_PER_COLLECTION = 20_000

ConfigOption = Annotated[
    Path | None, typer.Option("--config", envvar="SPELLPROOF_CONFIG", help="A TOML settings file.")
]

_T = TypeVar("_T")


def command_line(description: str) -> typer.Typer:
    return typer.Typer(
        help=description,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


def run_command_line(app: typer.Typer) -> None:
    if parent := os.environ.pop(PARENT_VARIABLE, None):
        threading.Thread(target=_stop_when_orphaned, args=[int(parent)], daemon=True).start()
    try:
        app()
    except SetupError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)


def run_daemon(daemon: Callable[[asyncio.Event], Awaitable[_T]]) -> _T:
    """Run `daemon` with an event that SIGTERM or Ctrl-C sets, upon which it drains and returns.
    A second signal ends the process at once."""

    allow_many_sockets()
    _settle_memory()

    async def main() -> _T:
        stopping = asyncio.Event()

        def on_signal(number: int) -> None:
            if stopping.is_set():
                os._exit(128 + number)
            stopping.set()

        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
        return await daemon(stopping)

    return uvloop.run(main())


@contextlib.asynccontextmanager
async def in_background(*duties: Coroutine[Any, Any, object]) -> AsyncIterator[None]:
    """Run `duties` for as long as the block. The first to fail ends the block with its error."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(duty) for duty in duties]
            yield
            for task in tasks:
                task.cancel()
    except BaseExceptionGroup as failures:
        first = failures.exceptions[0]
        raise first from first.__cause__


def allow_many_sockets() -> None:
    """Most systems start a process with room for 1,024, and let it ask for more."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError):  # macOS reports no ceiling, and then refuses that
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _settle_memory() -> None:
    """What start-up made lives for good. Walking it in every full collection would pause all
    streams for a tenth of a second, and what it freed would otherwise stay with the process."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    return_free_memory()


def return_free_memory() -> None:
    """malloc keeps what each thread once needed, so a daemon would creep up to the sum of peaks."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc has it
        trim(0)


def _stop_when_orphaned(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGTERM)
