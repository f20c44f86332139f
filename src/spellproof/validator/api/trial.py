"""Compiles the grammar on standard input, and prints `DONE` and then any error.

It is a process of its own, since a thread cannot be stopped when a compile runs on, and a schema
that overflows llguidance's stack takes the whole process down.
"""

import contextlib
import resource
import sys
import threading

from llguidance import LLMatcher

# A schema of a thousand properties takes a tenth of this.
CPU_SECONDS = 1
DONE = b"done\n"
_MEMORY_BYTES = 2**30
# A fraction of what other threads have, so what compiles here compiles in every engine.
_STACK_BYTES = 2**20


def _compile() -> None:
    grammar = sys.stdin.buffer.read().decode()
    sys.stdout.buffer.write(DONE + LLMatcher.validate_grammar(grammar).encode())


if __name__ == "__main__":
    for kind, limit in (
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_CPU, CPU_SECONDS),
        (resource.RLIMIT_DATA, _MEMORY_BYTES),
    ):
        with contextlib.suppress(ValueError):  # the system's own limit is lower
            resource.setrlimit(kind, (limit, limit))
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_compile).start()
