"""A validator as a process: a gateway, and audit workers as its children."""

import asyncio
import contextlib
import logging
import random
import socket
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from spellproof.host.checkpoint import Checkpoint
from spellproof.host.children import Child
from spellproof.host.files import load_identity
from spellproof.host.listener import bind, serve
from spellproof.host.program import in_background
from spellproof.host.registry import FileRegistry, Members, Registry
from spellproof.protocol.identity import Identity
from spellproof.protocol.release import Release
from spellproof.validator.api.app import make_app
from spellproof.validator.api.model import ServedModel
from spellproof.validator.gateway.chores import Chores
from spellproof.validator.gateway.desk import Desk
from spellproof.validator.gateway.network import Network
from spellproof.validator.pinning import pin_release, release_file
from spellproof.validator.probes import ProbeMaker
from spellproof.validator.settings import ValidatorSettings
from spellproof.validator.store.database import Database
from spellproof.validator.store.members import add_release
from spellproof.validator.text.prompt import Prompter

log = logging.getLogger(__name__)


@dataclass
class Validator:
    settings: ValidatorSettings
    identity: Identity
    model: ServedModel
    registry: Registry
    database: Database
    listener: socket.socket

    @classmethod
    def prepare(cls, settings: ValidatorSettings) -> Self:
        """What can fail quickly is tried before anything is downloaded."""
        listener = bind(settings.host, settings.port)
        identity = load_identity(settings.state)
        registry = FileRegistry(settings.registry_file)
        if not (settings.registry or registry.path.exists()):
            registry.write(Members())
        registry.read()
        database = Database.open(settings.state)
        checkpoint, release = pin_release(settings, weights=settings.audit_workers > 0)
        model = served_model(settings, checkpoint, release)
        return cls(settings, identity, model, registry, database, listener)

    @property
    def url(self) -> str:
        host, port, *_ = self.listener.getsockname()
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    @contextlib.asynccontextmanager
    async def gateway(self) -> AsyncIterator[Desk]:
        """Serve callers inside the block. To stop gracefully, `drain` the desk first."""
        settings, model, database = self.settings, self.model, self.database
        database.write(add_release, model.release, time.time())
        network = Network(
            settings,
            identity=self.identity,
            release=model.release,
            vocabulary=model.vocabulary,
            registry=self.registry,
            database=database,
            probes=ProbeMaker(model.prompter, model.release, random.SystemRandom()),
        )
        desk = Desk(settings, network, database)
        async with in_background(network.recorder.run()):
            async with (
                in_background(
                    network.fleet.run(),
                    network.keep_time(desk.tick),
                    network.follow_verdicts(),
                    desk.accounts.follow_store(),
                    Chores(settings, network, database).run(),
                ),
                serve(make_app(desk, model), self.listener),
            ):
                yield desk
            await network.recorder.add([])

    def audit_workers(self, logs: Path | None = None) -> list[Child]:
        pinned = self.settings.model_copy(update={"release": release_file(self.settings)})
        return [
            Child(
                name, "validator", ["worker"], pinned.as_variables(), logs and logs / f"{name}.log"
            )
            for name in (f"audit-{n + 1}" for n in range(self.settings.audit_workers))
        ]

    async def run(self, stopping: asyncio.Event) -> None:
        workers = [worker.keep_running() for worker in self.audit_workers()]
        async with in_background(*workers), self.gateway() as desk:
            facts = {"address": self.identity.address, "release": self.model.release.id}
            log.info("serving %s at %s/v1", self.model.name, self.url, extra=facts)
            if not self.registry.read().miners:
                log.warning("%s lists no miner yet", self.settings.registry_file)
            await stopping.wait()
            log.info("draining; a second signal stops at once")
            await desk.drain()
        log.info("stopped")


def served_model(
    settings: ValidatorSettings, checkpoint: Checkpoint, release: Release
) -> ServedModel:
    # A folder is served under its own name: callers have no business with the path to it.
    name = release.repository if release.revision else Path(release.repository).name
    return ServedModel(
        settings.served_name or name,
        release,
        checkpoint.vocabulary(release),
        Prompter.load(checkpoint, release, settings.chat_template),
    )
