"""The tokens of one order, passed from the links to the caller's handler.

A link never waits for a caller: tokens gather in each relay until the handler takes them.
"""

import asyncio
from collections.abc import Callable
from typing import Self

from spellproof.protocol.faults import CallerError, ValidatorFault
from spellproof.validator.gateway.dispatch import Dispatcher
from spellproof.validator.gateway.relay import Relay
from spellproof.validator.gateway.stream import Stream
from spellproof.validator.service import Delivery, Order
from spellproof.validator.store.records import Ending


class Pump:
    """Moves the replies that changed, once the loop has read all that the links had. So a token is
    never held back, and a gateway that is behind sends several in each write."""

    def __init__(self) -> None:
        self._due: list[LiveReply] = []

    def add(self, reply: "LiveReply") -> None:
        if not self._due:
            asyncio.get_running_loop().call_soon(self._run)
        self._due.append(reply)

    def _run(self) -> None:
        due, self._due = self._due, []
        for reply in due:
            reply.move()


class LiveReply:
    def __init__(
        self,
        order: Order,
        dispatcher: Dispatcher,
        pump: Pump,
        on_unpaid: Callable[[Order, int, Stream], None],
    ) -> None:
        self.order = order
        self.relays = [Relay(order, i, self, dispatcher) for i in range(len(order.choices))]
        self.unread_seconds = 0.0
        self._pump = pump
        self._on_unpaid = on_unpaid
        self._take: Callable[[Delivery], bool] | None = None
        self._unfinished = set(self.relays)  # as the caller sees it
        self._changed: dict[Relay, None] = {}  # a set that keeps its order
        self._failure: Exception | None = None
        self._loop = asyncio.get_running_loop()
        self._wake: asyncio.Future[None] | None = None

    @property
    def ending(self) -> Ending:
        if not self._unfinished:
            return Ending.FINISHED
        return Ending.FAILED if self._failure else Ending.CANCELLED

    @property
    def unread(self) -> bool:
        """Whether tokens are waiting for the handler."""
        return any(relay.pending for relay in self._changed)

    async def begin(self) -> None:
        first, *others = self.relays
        first.seek(admitted=False)
        while not first.started:
            if self._failure:
                raise self._failure
            await self._change()
        for relay in others:
            if not self._failure:
                relay.seek(admitted=True)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delivery:
        self.unread_seconds = 0.0
        while self._unfinished:
            while self._changed:
                del self._changed[relay := next(iter(self._changed))]
                if tokens := relay.pending:
                    relay.pending = []
                    if relay.finish:
                        self._unfinished.discard(relay)
                    return Delivery(relay.index, tokens, relay.finish)
            if self._failure:
                raise self._failure
            await self._change()
        raise StopAsyncIteration

    def bypass(self, take: Callable[[Delivery], bool]) -> None:
        self._take = take

    def move(self) -> None:
        """Hand new tokens straight to `take` if the handler is waiting, or else wake it."""
        if self._wake is None or self._wake.done():
            return  # it is busy, and will look when it comes back
        try:
            while self._take and self._changed:
                relay = next(iter(self._changed))
                if relay.finish or not relay.pending:
                    break
                if not self._take(Delivery(relay.index, relay.pending, None)):
                    break
                relay.pending = []
                del self._changed[relay]
        except Exception as error:  # noqa: BLE001 (the handler raises it)
            self._failure = error
            self.halt()
        if self._changed or not self._unfinished:
            self._wake_up()

    def stop(self, choice: int, tokens: int) -> None:
        relay = self.relays[choice]
        relay.stop()
        relay.tokens = tokens
        self._unfinished.discard(relay)

    def dispute(self, choice: int, tokens: int, fault: ValidatorFault) -> None:
        relay = self.relays[choice]
        relay.stop()
        relay.tokens = relay.disputed_at = tokens
        self._unfinished.add(relay)
        self.on_refused(fault)

    def halt(self) -> None:
        for relay in self.relays:
            relay.stop()

    async def rest(self) -> None:
        """Wait, after `halt`, until every miner has signed or missed."""
        while not all(relay.at_rest for relay in self.relays):
            await self._change()

    def on_change(self, relay: Relay) -> None:
        self._changed[relay] = None
        self._pump.add(self)

    def on_unpaid(self, relay: Relay, stream: Stream) -> None:
        self._on_unpaid(self.order, relay.index, stream)

    def on_refused(self, error: CallerError | ValidatorFault) -> None:
        self._failure = self._failure or error
        self._wake_up()

    def _change(self) -> asyncio.Future[None]:
        self._wake = self._loop.create_future()
        return self._wake

    def _wake_up(self) -> None:
        if self._wake and not self._wake.done():
            self._wake.set_result(None)
