"""The tokens of one order, passed from the links to the caller's handler.

A link never waits for a caller: tokens gather in each relay until the handler takes them.
"""

import asyncio
from collections.abc import Callable
from typing import Self

from spellproof.protocol.faults import ValidatorFault
from spellproof.validator.gateway.dispatch import Dispatcher
from spellproof.validator.gateway.relay import Pump, Relay
from spellproof.validator.gateway.stream import Stream
from spellproof.validator.service import Delivery, Order, Outlet
from spellproof.validator.store.records import Ending


class LiveReply:
    def __init__(
        self,
        order: Order,
        dispatcher: Dispatcher,
        pump: Pump,
        on_unpaid: Callable[[Order, int, Stream], None],
    ) -> None:
        self.order = order
        self.relays = [Relay(order, i, self, dispatcher, pump) for i in range(len(order.choices))]
        self.unread_seconds = 0.0
        self._on_unpaid = on_unpaid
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
        return bool(self._changed) and any(relay.pending for relay in self._changed)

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
                    relay.pending = None
                    if relay.finish:
                        self._unfinished.discard(relay)
                    return Delivery(relay.index, tokens, relay.finish)
            if self._failure:
                raise self._failure
            await self._change()
        raise StopAsyncIteration

    def bypass(self, outlet: Outlet) -> None:
        for relay in self.relays:
            relay.outlet = outlet

    def stop(self, choice: int, tokens: int) -> None:
        relay = self.relays[choice]
        relay.stop()
        relay.tokens = tokens
        self._unfinished.discard(relay)
        self._wake_up()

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
        self._wake_up()

    def on_unpaid(self, relay: Relay, stream: Stream) -> None:
        self._on_unpaid(self.order, relay.index, stream)

    def on_refused(self, error: Exception) -> None:
        self._failure = self._failure or error
        self._changed |= dict.fromkeys(self.relays)  # what the pump still holds comes first
        self._wake_up()

    def _change(self) -> asyncio.Future[None]:
        self._wake = self._loop.create_future()
        return self._wake

    def _wake_up(self) -> None:
        if self._wake and not self._wake.done():
            self._wake.set_result(None)
