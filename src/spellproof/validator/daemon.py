"""A validator as a process: a gateway, and audit workers as its children."""

import asyncio
import contextlib
import logging
import secrets
import socket
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from aiohttp import web

from spellproof.chain.registry import SubnetRegistry
from spellproof.host.children import Child
from spellproof.host.files import private_folder, read_text, write_private
from spellproof.host.listener import bind, serve
from spellproof.host.program import in_background
from spellproof.host.registry import FileRegistry, Members, Registry
from spellproof.protocol.faults import SetupError
from spellproof.protocol.identity import Identity
from spellproof.validator.api.app import make_app
from spellproof.validator.cors import allow_origins
from spellproof.validator.gateway.chores import Chores
from spellproof.validator.gateway.desk import Desk
from spellproof.validator.gateway.network import Network
from spellproof.validator.gateway.offering import Offering
from spellproof.validator.operator.app import make_operator_app
from spellproof.validator.pinning import pin_release
from spellproof.validator.publish import publish_releases
from spellproof.validator.settings import ValidatorSettings
from spellproof.validator.store.database import Database
from spellproof.validator.store.members import add_release
from spellproof.validator.weights import WeightSetter

log = logging.getLogger(__name__)


@dataclass
class Validator:
    settings: ValidatorSettings
    identity: Identity
    offerings: list[Offering]
    registry: Registry
    database: Database
    listener: socket.socket
    operator_listener: socket.socket | None = None

    @classmethod
    def prepare(cls, settings: ValidatorSettings) -> Self:
        """What can fail quickly is tried before anything is downloaded."""
        listener, port = bind(settings.host, settings.port), settings.operator_port
        operator = bind(settings.operator_host, port) if port else None
        identity = settings.identity(settings.state)
        registry = settings.subnet_registry(settings.state) or _file_registry(settings)
        database = Database.open(settings.state, settings.database, patient=True)
        offerings: list[Offering] = []
        for own in settings.for_each_release():
            checkpoint, release, file = pin_release(own, weights=own.audit_workers > 0)
            if any(each.release.id == release.id for each in offerings):
                raise SetupError(f"release {release.id} is listed twice")
            pinned = own.model_copy(update={"release": file})
            offerings.append(Offering.load(pinned, checkpoint, release))
        return cls(settings, identity, offerings, registry, database, listener, operator)

    @property
    def url(self) -> str:
        return url_of(self.listener)

    @property
    def operator_key_file(self) -> Path:
        return self.settings.state / "operator.key"

    @contextlib.asynccontextmanager
    async def gateway(self) -> AsyncIterator[Desk]:
        """Serve callers inside the block. To stop gracefully, `drain` the desk first."""
        settings, database = self.settings, self.database
        for each in self.offerings:
            database.write(add_release, each.release, each.model.name)
        network = Network(settings, self.identity, self.offerings, self.registry, database)
        desk = Desk(settings, network, database)
        api = make_app(desk, [each.model for each in self.offerings])
        publish_releases(api, self.identity.address, self.offerings)
        allow_origins(api, settings.cors_origins)
        async with in_background(network.recorder.run()):
            async with contextlib.AsyncExitStack() as exits:
                duties = in_background(
                    network.fleet.run(),
                    network.keep_time(desk.tick),
                    network.follow_verdicts(),
                    desk.accounts.follow_keys(),
                    desk.accounts.renew_holds(),
                    Chores(settings, network, database).run(),
                )
                await exits.enter_async_context(duties)
                if isinstance(self.registry, SubnetRegistry):
                    version, metrics = settings.weights_version, network.metrics.registry
                    setter = WeightSetter(self.registry, network.recorder, version, metrics)
                    await exits.enter_async_context(in_background(setter.run()))
                if self.operator_listener:
                    page = self._operator_app(network)
                    await exits.enter_async_context(serve(page, self.operator_listener))
                await exits.enter_async_context(serve(api, self.listener))
                yield desk
            await network.recorder.add([])  # all that came before it is then committed

    def audit_workers(self, logs: Path | None = None) -> list[Child]:
        wanted = [
            each.settings for each in self.offerings for _ in range(each.settings.audit_workers)
        ]
        named = {f"audit-{number}": own for number, own in enumerate(wanted, 1)}
        return [
            Child(name, "validator", ["worker"], own.as_variables(), logs and logs / f"{name}.log")
            for name, own in named.items()
        ]

    async def run(self, stopping: asyncio.Event) -> None:
        workers = [worker.keep_running() for worker in self.audit_workers()]
        async with in_background(*workers), self.gateway() as desk:
            for each in self.offerings:
                facts = {"release": each.release.id, "file": each.settings.release}
                log.info("serving %s at %s/v1", each.model.name, self.url, extra=facts)
            if not self.registry.read().miners:
                source = "the subnet" if self.settings.chain else self.settings.registry_file
                log.warning("%s lists no miner yet", source)
            await stopping.wait()
            log.info("draining; a second signal stops at once")
            await desk.drain()
        log.info("stopped")

    def _operator_app(self, network: Network) -> web.Application:
        if not self.operator_key_file.exists():
            write_private(self.operator_key_file, f"{secrets.token_urlsafe(32)}\n".encode())
        if not (key := read_text(self.operator_key_file).strip()):
            raise SetupError(f"{self.operator_key_file} is empty; delete it to get a new key")
        vocabularies = {each.release.id: each.model.vocabulary for each in self.offerings}
        return make_operator_app(self.database, key, network.metrics.registry, vocabularies)


def _file_registry(settings: ValidatorSettings) -> FileRegistry:
    registry = FileRegistry(settings.registry_file)
    if not (settings.registry or registry.path.exists()):
        private_folder(settings.state)
        registry.write(Members())
    registry.read()
    return registry


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
