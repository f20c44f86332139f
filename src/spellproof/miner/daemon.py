"""The miner: it admits the validators of its registry and shares one engine among their links."""

import asyncio
import contextlib
import logging
import secrets
import socket
import time
from typing import Self

from aiohttp import web

from spellproof.host.listener import LOOPBACK, bind, serve
from spellproof.host.registry import Member, Members, Registry, changes
from spellproof.miner.certificate import fresh_certificate
from spellproof.miner.engine import Engine
from spellproof.miner.grants import share
from spellproof.miner.link import Link
from spellproof.miner.metrics import Metrics
from spellproof.miner.settings import DRAIN_SECONDS, url_of
from spellproof.miner.status import View, storable
from spellproof.miner.wire import CLOSE_SECONDS, Wire
from spellproof.protocol.faults import ProtocolError
from spellproof.protocol.handshake import NONCE_BYTES, MinerHandshake
from spellproof.protocol.identity import Identity
from spellproof.protocol.messages import LINK_PATH, Report, encode
from spellproof.protocol.release import Release

log = logging.getLogger(__name__)

# Two round trips, with room for a validator that dials hundreds of miners at once.
HANDSHAKE_SECONDS = 10.0
# Each stranger can hold a frame's worth of memory. Past this number the oldest one is turned away,
# so that idle connections cannot lock a validator out.
MAX_HANDSHAKES = 64
# One for each of a validator's gateway processes.
MAX_LINKS_PER_VALIDATOR = 64


class Miner:
    """Serves inside `async with`, on `listener` or else on a free loopback port.

    Leaving the block drops every link and closes the engine. To stop gracefully, `drain` first.
    """

    def __init__(
        self,
        engine: Engine,
        *,
        identity: Identity,
        release: Release,
        registry: Registry,
        listener: socket.socket | None = None,
    ) -> None:
        self.engine = engine
        self.identity = identity
        self.release = release
        self.links: list[Link] = []
        self.draining = False
        self.engine_notes: list[str] = []
        self.failure: Exception | None = None  # of the engine, for good
        self.failed = asyncio.Event()
        self.metrics = Metrics()
        self.metrics.slots.set_function(lambda: engine.capacity.slots)
        self.metrics.links.set_function(lambda: len(self.links))
        self.metrics.streams.set_function(lambda: sum(len(link.streams) for link in self.links))
        self.metrics.draining.set_function(lambda: self.draining)
        self._registry = registry
        self._validators: dict[str, Member] = {}
        self._reports: dict[str, tuple[float, Report]] = {}
        self._handshakes: list[asyncio.Timeout] = []
        self._certificate = fresh_certificate()
        self._listener = listener or bind(LOOPBACK, 0)
        self._exits = contextlib.AsyncExitStack()
        host, self.port, *_ = self._listener.getsockname()
        self.url = url_of(host, self.port)

    async def __aenter__(self) -> Self:
        async with contextlib.AsyncExitStack() as exits:
            exits.push_async_callback(self.engine.close)
            exits.enter_context(self._listener)
            members = self._registry.read()
            self._admit_only(members)
            app = web.Application()
            app.router.add_get(LINK_PATH, self._accept)
            await exits.enter_async_context(serve(app, self._listener, self._certificate.tls))
            exits.callback(asyncio.create_task(self._follow_registry(members)).cancel)
            exits.push_async_callback(_stop, asyncio.create_task(self._follow_engine()))
            self._exits = exits.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        self.draining = True
        for link in self.links:
            link.end(ConnectionAbortedError("the miner stopped"))
        await self._exits.aclose()

    async def drain(self, seconds: float = DRAIN_SECONDS) -> None:
        """Ask for no more jobs, and give open streams `seconds` to finish."""
        self.draining = True
        await asyncio.gather(*(link.drain(seconds) for link in self.links))

    def views(self) -> list[View]:
        """How things stand with each validator of the registry."""
        views = []
        for address, validator in self._validators.items():
            links = self._links_of(address)
            reported_at, report = self._reports.get(address, (None, None))
            slots = sum(link.allowance.granted for link in links)
            views.append(View(validator.name, address, len(links), slots, reported_at, report))
        return views

    async def _accept(self, request: web.Request) -> web.StreamResponse:
        wire = Wire()
        await wire.prepare(request)
        transport, peer = request.transport, {"peer": request.remote}
        try:
            validator = await self._shake_hands(wire)
            peer["validator"] = validator.name
            log.info("link open", extra=peer)
            await self._serve(wire, validator)
        except ProtocolError as error:
            log.warning("link refused: %s", error, extra=peer)
            self.metrics.refusals.inc()
            await wire.refuse(str(error))
        except ConnectionError as error:
            log.info("link closed: %s", error, extra=peer)
        finally:
            try:
                await asyncio.wait_for(wire.close(), CLOSE_SECONDS)
            except TimeoutError:  # a peer that reads nothing would hold the socket for ever
                if transport:
                    transport.abort()
        return wire

    async def _shake_hands(self, wire: Wire) -> Member:
        validators = self._validators
        handshake = MinerHandshake(
            self.identity,
            validators=validators,
            release=self.release.id,
            certificate=self._certificate.der,
            nonce=secrets.token_bytes(NONCE_BYTES),
        )
        try:
            async with asyncio.timeout(HANDSHAKE_SECONDS) as limit:
                self._handshakes.append(limit)
                if len(self._handshakes) > MAX_HANDSHAKES:
                    oldest = self._handshakes.pop(0)
                    if not oldest.expired():
                        oldest.reschedule(0)
                await wire.send_bytes(encode(handshake.welcome(await wire.read())))
                return validators[handshake.accept(await wire.read())]
        except TimeoutError:
            raise ProtocolError("the handshake took too long") from None
        finally:
            if limit in self._handshakes:
                self._handshakes.remove(limit)

    async def _serve(self, wire: Wire, validator: Member) -> None:
        if self.draining:
            raise ProtocolError("the miner is draining")
        if len(self._links_of(validator.address)) >= MAX_LINKS_PER_VALIDATOR:
            raise ProtocolError(f"a validator may hold {MAX_LINKS_PER_VALIDATOR} links")
        link = Link(
            wire,
            validator,
            engine=self.engine,
            identity=self.identity,
            release=self.release,
            metrics=self.metrics,
            on_report=self._keep_report,
        )
        self.links.append(link)
        try:
            self._share_out()
            await link.serve()
        finally:
            self.links.remove(link)
            self._share_out()

    def _share_out(self) -> None:
        addresses = [link.validator.address for link in self.links]
        shares = share(self.engine.capacity.slots, addresses)
        for link, slots in zip(self.links, shares, strict=True):
            if (address := link.validator.address) not in self._validators:
                link.end(ProtocolError(f"validator {address} has left the miner's registry"))
            elif not self.draining:
                link.grant(slots)

    def _keep_report(self, validator: Member, report: Report) -> None:
        _, last = self._reports.get(validator.address, (None, None))
        if last is None or last.standing != report.standing:
            log.info("standing: %s", report.standing, extra={"validator": validator.name})
        self._reports[validator.address] = time.time(), storable(report)
        self.metrics.note_report(validator.name, report)

    async def _follow_engine(self) -> None:
        def on_change(notes: list[str]) -> None:
            self.engine_notes = notes
            self._share_out()

        try:
            await self.engine.watch(on_change)
        except Exception as error:  # noqa: BLE001 - an engine that nobody watches must get no jobs
            self.failure, self.draining = error, True
            for link in self.links:
                link.grant(0)
            self.failed.set()

    async def _follow_registry(self, members: Members) -> None:
        async for changed in changes(self._registry, members):
            self._admit_only(changed)

    def _admit_only(self, members: Members) -> None:
        self._validators = {validator.address: validator for validator in members.validators}
        if not self._validators:
            log.warning("the registry lists no validator, so no link will be accepted")
        self._share_out()

    def _links_of(self, address: str) -> list[Link]:
        return [link for link in self.links if link.validator.address == address]


async def _stop(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])
