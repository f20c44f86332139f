"""One choice of a reply, carried by one miner after another until it is complete."""

import asyncio
import secrets
import time
from collections.abc import Callable
from typing import Protocol

from spellproof.protocol.faults import CallerError, ValidatorFault
from spellproof.protocol.job import Job, Token
from spellproof.protocol.transcript import Finish
from spellproof.validator.gateway.dispatch import Claim, Dispatcher
from spellproof.validator.gateway.link import Link
from spellproof.validator.gateway.stream import Stream
from spellproof.validator.policy.routing import prefix_marks
from spellproof.validator.service import Order, Outlet

# A job that this many miners in a row cannot begin is given up, before it costs every miner a miss.
FRUITLESS_TRIES = 4


def new_job_id() -> str:
    return secrets.token_hex(16)


class Owner(Protocol):
    def on_change(self, relay: "Relay") -> None:
        """The relay has started, has new tokens, or has come to rest."""

    def on_unpaid(self, relay: "Relay", stream: Stream) -> None: ...

    def on_refused(self, error: Exception) -> None: ...


class Pump:
    """Moves the relays that have new tokens, once the loop has read all that the links had. So a
    gateway that is behind sends several in each write. It holds a token back only to leave
    `merge_seconds` between one round and the next."""

    def __init__(self, merge_seconds: float) -> None:
        self._merge_seconds = merge_seconds
        self._due: list[Relay] = []
        self._rests_until = 0.0

    def add(self, relay: "Relay") -> None:
        if not self._due:
            loop = asyncio.get_running_loop()
            if (wait := self._rests_until - time.monotonic()) > 0:
                loop.call_later(wait, self._run)
            else:
                loop.call_soon(self._run)
        self._due.append(relay)

    def _run(self) -> None:
        due, self._due = self._due, []
        self._rests_until = time.monotonic() + self._merge_seconds
        for relay in due:
            relay.move()


class Relay:
    __slots__ = (
        "_cancel", "_claim", "_dispatcher", "_fruitless", "_marks", "_owner", "_pump", "_release",
        "_tried", "_written", "choice", "clean", "disputed_at", "finish", "index", "outlet",
        "pending", "started", "stopped", "tokens",
    )  # fmt: skip

    def __init__(
        self, order: Order, index: int, owner: Owner, dispatcher: Dispatcher, pump: Pump
    ) -> None:
        self.outlet: Outlet | None = None
        self._pump = pump
        self.index = index
        self.choice = order.choices[index]
        self.pending: list[Token] | None = None  # not yet taken by the caller; at most `max_tokens`
        self.tokens = 0  # the count that is billed
        self.finish: Finish | None = None
        self.started = False
        self.stopped = False
        self.disputed_at: int | None = None  # the index of a token that the grammar bars
        self.clean: list[Stream] = []
        self._owner = owner
        self._dispatcher = dispatcher
        self._release = order.release
        self._marks = list(prefix_marks(order.key, self.choice.prompt_ids))
        self._written: list[int] = []  # by the streams that have settled
        self._tried: set[Link] = set()
        self._fruitless = 0
        self._claim: Claim | None = None
        self._cancel: Callable[[], None] | None = None

    @property
    def at_rest(self) -> bool:
        """No miner is working on it, and none will."""
        return self._cancel is None and (self.stopped or self.finish is not None)

    def seek(self, *, admitted: bool) -> None:
        """Find a miner for the rest. The seed stays, so it draws what the last one would have."""
        job = Job(
            id=new_job_id(),
            prompt_ids=self.choice.prompt_ids,
            resumed_ids=self._written,
            sampling=self.choice.sampling,
        )
        self._claim = Claim(job, self._release, self, admitted, self._marks)
        self._dispatcher.place(self._claim)

    def stop(self) -> None:
        self.stopped = True
        self.pending = None
        if self._claim:
            self._dispatcher.withdraw(self._claim)
        if self._cancel and not self.finish:
            self._cancel()

    def accepts(self, link: Link) -> bool:
        return link.ready and link not in self._tried

    def start(self, link: Link, job: Job) -> None:
        self.started, self._claim = True, None
        self._tried.add(link)
        self._cancel = link.start(job, self)
        self._owner.on_change(self)

    def refuse(self, error: CallerError | ValidatorFault) -> None:
        self._owner.on_refused(error)

    def on_token(self, stream: Stream, token: Token) -> None:
        self.tokens += 1
        self.finish = stream.finish
        if self.pending:
            self.pending.append(token)
        else:
            self.pending = [token]
            self._pump.add(self)

    def move(self) -> None:
        """Hand new tokens to the outlet, or else leave them for the handler."""
        if not (tokens := self.pending):
            return
        try:
            if self.outlet and not self.finish and self.outlet.take(self.index, tokens):
                self.pending = None
                return
        except Exception as error:  # noqa: BLE001 (the handler raises it)
            self.stop()
            self._owner.on_refused(error)
        self._owner.on_change(self)

    def on_settled(self, stream: Stream) -> None:
        self._cancel = None
        self._written = self._written + stream.token_ids
        self._fruitless = 0 if stream.token_ids else self._fruitless + 1
        if stream.clean:
            self.clean.append(stream)
        else:
            self._owner.on_unpaid(self, stream)
        if self.at_rest:
            self._owner.on_change(self)
        elif self._fruitless < FRUITLESS_TRIES:
            self.seek(admitted=True)
        else:
            message = f"{FRUITLESS_TRIES} miners in a row failed this request"
            self.refuse(ValidatorFault(message, code="miners_unavailable"))
