"""Progress on standard error: a bar on a terminal, and a line now and then in a log."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

_LOG_EVERY_SECONDS = 10


@contextlib.contextmanager
def progress(label: str, total: int, *, quiet: bool = False) -> Iterator[Callable[[], None]]:
    """Yields the function to call after each step."""
    console = Console(stderr=True, quiet=quiet, highlight=False)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    live = console.is_terminal and not quiet
    # Lines printed to a terminal go above the bar; a pipe must still get them.
    shared = Console().is_terminal
    with Progress(
        *columns, console=console, transient=True, disable=not live, redirect_stdout=shared
    ) as bar:
        task, done, logged = bar.add_task(label, total=total), 0, time.monotonic()

        def advance() -> None:
            nonlocal done, logged
            done += 1
            bar.advance(task)
            if not live and time.monotonic() - logged > _LOG_EVERY_SECONDS:
                logged = time.monotonic()
                console.print(f"{label}: {done} of {total}")

        if not live:
            console.print(f"{label}: 0 of {total}")
        yield advance
