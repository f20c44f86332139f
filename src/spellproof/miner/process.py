"""A miner as a process: its files, ports and signals."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal

import psutil

from spellproof.chain.publishing import keep_published
from spellproof.chain.registry import SubnetRegistry
from spellproof.host.checkpoint import Checkpoint
from spellproof.host.files import private_folder
from spellproof.host.listener import bind, serve
from spellproof.host.logs import start_logging
from spellproof.host.program import in_background, run_daemon
from spellproof.host.registry import FileRegistry
from spellproof.miner.daemon import Miner
from spellproof.miner.engine import Engine, EngineError
from spellproof.miner.model import find_model
from spellproof.miner.settings import MinerSettings
from spellproof.miner.status import Status, write_status
from spellproof.protocol.faults import SetupError
from spellproof.protocol.release import Release

log = logging.getLogger(__name__)

# However fast reports come, the status file is written no more often than this.
STATUS_SECONDS = 1.0

EngineMaker = Callable[[Checkpoint, Release, MinerSettings], Engine]


def run_miner(settings: MinerSettings, make_engine: EngineMaker, *, weights: bool = True) -> None:
    """Serve until a signal, then drain. What can fail quickly is tried before the model loads."""
    start_logging("miner", settings.log_format)
    identity = settings.identity(private_folder(settings.state))
    subnet = settings.subnet_registry(settings.state, settings.validator_stake)
    registry = subnet or _file_registry(settings)
    listener = bind(settings.host, settings.port)
    scrapes = bind(settings.metrics_host, settings.metrics_port) if settings.metrics_port else None
    checkpoint, release = find_model(settings, weights=weights)
    log.info("loading %s", checkpoint.name, extra={"release": release.id})
    engine = make_engine(checkpoint, release, settings)
    miner = Miner(engine, identity=identity, release=release, registry=registry, listener=listener)
    run_daemon(partial(_serve, miner, scrapes, subnet, settings))
    if miner.failure:  # status 1, as a restart may well help
        expected = isinstance(miner.failure, EngineError)
        trace = None if expected else miner.failure
        log.critical("the engine is broken for good: %s", miner.failure, exc_info=trace)
        raise SystemExit(1)


def _file_registry(settings: MinerSettings) -> FileRegistry:
    registry = FileRegistry(settings.registry_file)
    if not registry.path.exists():
        raise SetupError(
            f"there is no registry at {registry.path}. Put the [[validators]] entry of each "
            f"validator to serve there, or name another file with --registry"
        )
    registry.read()
    return registry


async def _serve(
    miner: Miner,
    scrapes: socket.socket | None,
    subnet: SubnetRegistry | None,
    settings: MinerSettings,
    stopping: asyncio.Event,
) -> None:
    async with contextlib.AsyncExitStack() as exits:
        await exits.enter_async_context(miner)
        if subnet:
            publishing = keep_published(subnet, settings.public_endpoint)
            await exits.enter_async_context(in_background(publishing))
        if scrapes:
            await exits.enter_async_context(serve(miner.metrics.app(), scrapes))
        publisher = asyncio.create_task(_publish(miner, settings.state))
        capacity = miner.engine.capacity
        facts = {"slots": capacity.slots, "context_length": capacity.context_length}
        log.info("serving at %s", miner.url, extra={"address": miner.identity.address} | facts)
        endings = [asyncio.create_task(event.wait()) for event in (stopping, miner.failed)]
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        log.info("draining; a second signal stops at once")
        await miner.drain(settings.drain_seconds)
        publisher.cancel()
    _write(settings.state, _status(miner, "stopped"))
    log.info("stopped")


async def _publish(miner: Miner, state: Path) -> None:
    written = None
    while True:
        status = _status(miner, "draining" if miner.draining else "serving")
        if status != written:
            await asyncio.to_thread(_write, state, written := status)
        await asyncio.sleep(STATUS_SECONDS)


def _write(state: Path, status: Status) -> None:
    try:
        write_status(state, status)
    except SetupError as error:  # a full disk is no reason to stop earning
        log.error("the status is out of date: %s", error)


def _status(miner: Miner, state: Literal["serving", "draining", "stopped"]) -> Status:
    process = psutil.Process()
    return Status(
        state=state,
        pid=process.pid,
        started_at=process.create_time(),
        address=miner.identity.address,
        url=miner.url,
        model=miner.release.repository,
        release=miner.release.id,
        validators=miner.views(),
        engines=miner.engine_notes if state != "stopped" else [],
    )
