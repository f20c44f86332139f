"""Lets only workable grammars reach a miner, and only tokens that they allow reach a caller."""

import asyncio
import contextlib
import hashlib
import re
import sys
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable
from functools import partial
from weakref import WeakValueDictionary

from spellproof.protocol.faults import CallerError, ValidatorFault
from spellproof.protocol.grammar import Cursor, Grammars
from spellproof.validator.api import trial
from spellproof.validator.api.constraint import Constraint, unsupported_schema
from spellproof.validator.api.pool import Pool
from spellproof.validator.service import Delivery, Reply

# Trials, and as many threads for masks, so that a few hard grammars hold up no others.
_AT_ONCE = 4
# A reply's masks share a thread with others' until they have taken more CPU seconds than this: so
# many at the start, when the lexer is built, and so many for each token.
_START_SECONDS, _TOKEN_SECONDS = 0.02, 0.0002
_LIGHT_TOKENS = 8  # more at once are worth a thread of their own
_TRIALS_REMEMBERED = 4096
_TOO_COMPLEX = "it is too complex"
# llguidance names a place in our grammar, and then quotes it, which would not help a caller.
_CAUSE = re.compile(r"(?:at \d+\(\d+\): )?(?:failed to compile JSON schema: )?(.{0,300})")


class Warden:
    def __init__(self) -> None:
        self._threads = Pool(_AT_ONCE, "warden")
        self._trials = asyncio.Semaphore(_AT_ONCE)
        # One trial at a time for each API key, so that no caller can keep the others' waiting.
        self._turns: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()
        self._objections: OrderedDict[bytes, str] = OrderedDict()

    async def admit(self, constraint: Constraint, grammars: Grammars, key: int) -> None:
        """Raises `CallerError` unless every honest engine can start on the grammar."""
        digest = hashlib.sha256((grammars.release.id + constraint.grammar).encode()).digest()
        if (objection := self._objections.get(digest)) is None:
            async with self._turns.setdefault(key, asyncio.Lock()), self._trials:
                if (objection := self._objections.get(digest)) is None:
                    objection = await self._object_to(constraint.grammar, grammars)
                    self._objections[digest] = objection
            if len(self._objections) > _TRIALS_REMEMBERED:
                self._objections.popitem(last=False)
        if objection:
            raise unsupported_schema(constraint.param, objection)

    async def follow(
        self,
        reply: Reply,
        constraint: Constraint,
        grammars: Grammars,
        has_ended: Callable[[int], bool],
    ) -> AsyncIterator[Delivery]:
        """The deliveries of `reply`, up to a token that the audit would flag or could not judge."""
        cursors: dict[int, Cursor] = {}
        counts: dict[int, int] = {}
        credit = _START_SECONDS

        def advance(choice: int, token_ids: list[int]) -> int:
            nonlocal credit
            began = time.thread_time()
            if choice not in cursors:
                cursors[choice] = grammars.cursor(constraint.grammar, strict=True)
            allowed = len(cursors[choice].follow(token_ids))
            spent = time.thread_time() - began
            credit = min(credit + allowed * _TOKEN_SECONDS - spent, _START_SECONDS)
            return allowed

        async for choice, tokens, finish in reply:
            is_light = credit > 0 and choice in cursors and len(tokens) <= _LIGHT_TOKENS
            run = self._threads.together if is_light else self._threads.alone
            allowed = await run(partial(advance, choice, [token.id for token in tokens]))
            counts[choice] = count = counts.get(choice, 0) + allowed
            yield Delivery(choice, tokens[:allowed], finish if allowed == len(tokens) else None)
            if allowed == len(tokens) or has_ended(choice):
                continue
            if cursors[choice].failure:
                reply.stop(choice, count)
                raise _given_up(constraint, count)
            fault = ValidatorFault(
                "A miner wrote a token that the schema does not allow. Send the request again.",
                code="schema_violated",
            )
            reply.dispute(choice, count, fault)
            raise fault

    def close(self) -> None:
        self._threads.close()

    async def _object_to(self, grammar: str, grammars: Grammars) -> str:
        if objection := await _try_compiling(grammar):
            return objection
        failure = await self._threads.alone(lambda: grammars.cursor(grammar, strict=True).failure)
        return failure and _TOO_COMPLEX


async def _try_compiling(grammar: str) -> str:
    child = await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", trial.__file__),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
        start_new_session=True,
    )
    try:
        said, complaints = await child.communicate(grammar.encode())
    finally:
        with contextlib.suppress(ProcessLookupError):
            child.kill()
    if await child.wait() > 0:
        raise RuntimeError(f"a grammar's trial could not run: {complaints[-500:]!r}")
    if not said.startswith(
        trial.DONE
    ):  # it was killed at one of its limits, or llguidance panicked
        return f"{_TOO_COMPLEX} to compile in {trial.CPU_SECONDS} s"
    cause = _CAUSE.match(said.removeprefix(trial.DONE).decode(errors="replace").strip())
    return cause[1] if cause else ""


def _given_up(constraint: Constraint, tokens: int) -> CallerError:
    return unsupported_schema(
        constraint.param, f"it became too complex to follow after {tokens} tokens of the reply"
    )
