"""The service behind the API: it admits an order, and sees it through to its record."""

import asyncio
import contextlib
import dataclasses
import socket
import time
from collections.abc import AsyncIterator
from typing import Any

from msgspec.structs import replace

from spellproof.audit.verdict import Outcome
from spellproof.protocol.faults import ValidatorFault
from spellproof.validator.gateway.accounts import Accounts
from spellproof.validator.gateway.network import POLL_SECONDS, Network
from spellproof.validator.gateway.relay import Pump
from spellproof.validator.gateway.reply import LiveReply
from spellproof.validator.gateway.stream import Stream
from spellproof.validator.policy.scrutiny import Urgency
from spellproof.validator.receipts import receipt_of
from spellproof.validator.service import Choice, Order
from spellproof.validator.settings import ValidatorSettings
from spellproof.validator.store.database import Database, StoreError
from spellproof.validator.store.records import Record
from spellproof.validator.store.work import refund, verdicts_of_reply
from spellproof.validator.text.prompt import context_exceeded


class Desk:
    def __init__(self, settings: ValidatorSettings, network: Network, database: Database) -> None:
        gateway = f"{socket.gethostname()}:{settings.port}:{settings.state}"
        self.accounts = Accounts(database, network.recorder, gateway)
        self._settings = settings
        self._network = network
        self._database = database
        self._pump = Pump(settings.merge_seconds)
        self._handlers: dict[LiveReply, asyncio.Task[Any] | None] = {}
        self._concluding: set[asyncio.Task[StoreError | None]] = set()

    @property
    def ready_miners(self) -> int:
        return 0 if self._objection() else len(self._network.fleet.ready())

    def room(self, release: str) -> int:
        return sum(1 + max(0, link.free_slots) for link in self._network.fleet.ready(release))

    async def authenticate(self, secret: str) -> int:
        return await self.accounts.authenticate(secret)

    async def receipt(self, key: int, reply_id: str) -> dict[str, Any]:
        return await asyncio.to_thread(self._database.read, receipt_of, key, reply_id)

    @contextlib.asynccontextmanager
    async def serve(self, order: Order) -> AsyncIterator[LiveReply]:
        if objection := self._objection():
            raise objection
        order = self._fitted(order)
        output = sum(choice.sampling.max_tokens for choice in order.choices)
        prices = self._network.offerings[order.release].settings.prices
        reply = LiveReply(order, self._network.dispatcher, self._pump, self._keep_unpaid)
        self._handlers[reply] = asyncio.current_task()
        try:
            try:
                await self.accounts.hold(
                    order.key, order.id, prices.cost(order.prompt_tokens, output)
                )
                await reply.begin()
                yield reply
            finally:
                # The record is written by a task of its own, which outlives a caller who leaves.
                reply.halt()
                conclusion = asyncio.create_task(self._conclude(reply))
                self._concluding.add(conclusion)
                conclusion.add_done_callback(self._concluding.discard)
                failure = await asyncio.shield(conclusion)
            if failure:
                raise _anew(failure)
            if order.audit_first:
                await self._await_pass(order)
        finally:
            del self._handlers[reply]

    def tick(self, seconds: float) -> None:
        """Drop each caller who has stopped reading, so that it holds no memory for ever."""
        for reply, handler in self._handlers.items():
            reply.unread_seconds = reply.unread_seconds + seconds if reply.unread else 0.0
            if handler and reply.unread_seconds > self._settings.reader_seconds:
                reply.halt()
                handler.cancel()

    async def drain(self) -> None:
        """Take no more orders, and give open replies their time to end."""
        self._network.draining = True
        if not await self._empties_within(self._settings.drain_seconds):
            for reply in self._handlers:
                reply.on_refused(_shutting_down())
                reply.halt()
            await self._empties_within(self._settings.stall_seconds)

    async def _conclude(self, reply: LiveReply) -> StoreError | None:
        await reply.rest()
        records: list[Record] = [*self.accounts.free(reply.order.id)]
        if reply.relays[0].started:
            usage, jobs = self._network.books.close(reply)
            records += [*jobs, usage]
        failure = await self._network.recorder.add(records) if records else None
        self.accounts.forget(reply.order.id)
        return failure

    async def _empties_within(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while self._handlers or self._concluding:
            if time.monotonic() >= deadline:
                return False
            await asyncio.sleep(0.02)
        return True

    def _objection(self) -> ValidatorFault | None:
        if failure := self._network.recorder.failure:
            return _anew(failure)
        return _shutting_down() if self._network.draining else None

    def _fitted(self, order: Order) -> Order:
        """Miners may declare less context than the release has. The longest sets the room."""
        contexts = [link.grant.context_length for link in self._network.fleet.ready(order.release)]
        if not contexts:
            return order
        longest = max(contexts)
        choices = []
        for prompt_ids, sampling in order.choices:
            if (room := longest - len(prompt_ids)) < 1:
                raise context_exceeded(longest, len(prompt_ids), "messages")
            fitted = replace(sampling, max_tokens=min(sampling.max_tokens, room))
            choices.append(Choice(prompt_ids, fitted))
        return dataclasses.replace(order, choices=choices)

    def _keep_unpaid(self, order: Order, choice: int, stream: Stream) -> None:
        urgency = Urgency.CALLER_WAITS if order.audit_first else Urgency.WATCHED
        self._network.recorder.add([self._network.books.unpaid(stream, order.id, choice, urgency)])

    async def _await_pass(self, order: Order) -> None:
        wait = self._settings.audit_wait_seconds
        deadline = time.monotonic() + wait
        fault = ValidatorFault(f"no audit ended within {wait:g} s", code="audit_unavailable")
        while time.monotonic() < deadline:
            verdicts = await asyncio.to_thread(self._database.read, verdicts_of_reply, order.id)
            outcomes = {verdict and verdict.outcome for verdict in verdicts}
            if outcomes <= {Outcome.PASS}:
                return
            if outcomes - {Outcome.PASS, None}:
                fault = ValidatorFault("the reply did not pass its audit", code="audit_failed")
                break
            await asyncio.sleep(POLL_SECONDS)
        await self._network.recorder.write(refund, order.id)
        raise fault


def _anew(failure: StoreError) -> ValidatorFault:
    """One error that is raised in many requests would gather all of their tracebacks."""
    return ValidatorFault(str(failure), code=failure.code)


def _shutting_down() -> ValidatorFault:
    return ValidatorFault("the validator is shutting down", code="shutting_down")
