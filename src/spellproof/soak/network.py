"""A network on this machine, of the real programs, each of which the soak can stop and start."""

import asyncio
import contextlib
import os
import secrets
import shlex
import signal
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from spellproof.host.children import Child
from spellproof.host.files import load_identity, private_folder, write_private
from spellproof.host.listener import LOOPBACK, free_port
from spellproof.host.registry import FileRegistry, Member, Members, MinerEntry
from spellproof.host.settings import DEFAULT_MODEL
from spellproof.miner.settings import url_of
from spellproof.soak.cable import Cable
from spellproof.soak.records import Crashed
from spellproof.soak.settings import Plot, SoakSettings
from spellproof.soak.target import Door, Target, pinned
from spellproof.validator.settings import LocalSettings
from spellproof.validator.store import keys
from spellproof.validator.store.database import Database

# Every process shares a few cores, as under `spellproof-validator local`.
_CROWDED = ("slowest_output", "slowest_prefill", "queue_seconds", "drain_seconds")
_MINER_DRAIN_SECONDS = 5


@dataclass
class LocalMiner:
    child: Child
    cable: Cable
    plot: Plot | None
    cue: Path  # a late cheat is honest until this file exists

    @property
    def name(self) -> str:
        return self.child.name


class LocalNetwork:
    def __init__(self, settings: SoakSettings, folder: Path) -> None:
        checkpoint, release = pinned(settings, DEFAULT_MODEL, weights=True)
        self._settings = settings
        self._folder = private_folder(folder.resolve())
        self._state = private_folder(self._folder / "validator")
        self._registry = FileRegistry(self._folder / "registry.toml")
        self._release_file = self._folder / "release.json"
        models = settings.honest + len(settings.plots) + 1  # with the audit's
        self._threads = max(1, (os.cpu_count() or 1) // models)
        self._held_down: set[str] = set()
        write_private(self._release_file, release.model_dump_json(indent=2).encode())

        port, operator_port, name = free_port(), free_port(), checkpoint.name
        api = Door(f"http://{LOOPBACK}:{port}", keys.new_secret())
        operator = Door(f"http://{LOOPBACK}:{operator_port}", secrets.token_urlsafe(32))
        write_private(self._state / "operator.key", f"{operator.key}\n".encode())
        with contextlib.closing(Database.open(self._state)) as database:
            database.write(keys.add_key, "soak", api.key, keys.Limits(), time.time())
        self.target = Target(api, operator, name, checkpoint, release)

        flags: dict[str, object] = {each: getattr(LocalSettings(), each) for each in _CROWDED}
        flags |= {"state": self._state, "registry": self._registry.path, "served_name": name}
        flags |= {"port": port, "operator_port": operator_port, "audit_workers": 0}
        flags |= {"audit_rate": settings.audit_rate, "stall_seconds": settings.stall_seconds}
        flags |= {"chat_template": settings.chat_template}
        self.gateway = self._child("validator", "validator run", flags, settings.validator_flags)
        flags = {"state": self._state, "audit_threads": self._threads}
        flags |= {"calibration": settings.calibration or self._calibration_beside_release()}
        self.worker = self._child("audit", "validator worker", flags)
        self.miners = [self._miner(f"honest-{n + 1}", None) for n in range(settings.honest)]
        for number, plot in enumerate(settings.plots, 1):
            self.miners.append(self._miner(f"cheat-{number}", plot))

    @property
    def children(self) -> list[Child]:
        return [self.gateway, self.worker, *(miner.child for miner in self.miners)]

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as exits:
            for miner in self.miners:
                await exits.enter_async_context(miner.cable.laid())
            self._write_registry()
            exits.push_async_callback(self._stop)
            for child in self.children:
                await child.start()
            yield

    @contextlib.asynccontextmanager
    async def without(self, child: Child, ending: signal.Signals) -> AsyncIterator[None]:
        """End a process, and start it again after the block."""
        self._held_down.add(child.name)
        child.send(ending)
        if child.process:
            await child.process.wait()
        yield
        await child.start()
        self._held_down.discard(child.name)

    def crashes(self) -> Iterator[tuple[Child, Crashed]]:
        """Processes that have ended unasked."""
        for child in self.children:
            status = child.process.returncode if child.process else None
            if status is not None and child.name not in self._held_down:
                yield child, Crashed(process=child.name, status=status, last_line=child.last_line())

    def memory(self) -> dict[str, tuple[int, int]]:
        found = {}
        for child in self.children:
            if child.process and child.process.returncode is None:
                with contextlib.suppress(psutil.Error):
                    pid = child.process.pid
                    found[child.name] = (pid, psutil.Process(pid).memory_info().rss)
        return found

    async def _stop(self) -> None:
        """The gateway goes first, so that it sees no miner leave."""
        await self.gateway.stop()
        await asyncio.gather(*(child.stop() for child in self.children))

    def _calibration_beside_release(self) -> Path | None:
        """The worker would look there itself, had the release not been copied."""
        release = self._settings.release
        beside = release.with_name("calibration.json") if release else None
        return beside if beside and beside.exists() else None

    def _miner(self, name: str, plot: Plot | None) -> LocalMiner:
        state, port = private_folder(self._folder / name), free_port()
        flags: dict[str, object] = {"state": state, "port": port, "registry": self._registry.path}
        flags |= {"threads": self._threads, "drain_seconds": _MINER_DRAIN_SECONDS}
        cue = state / "cheating"
        if plot is None:
            child = self._child(name, "miner run", flags, self._settings.miner_flags)
        else:
            flags |= {"cheat": plot.cheat, "honest_until": None if plot.after is None else cue}
            child = self._child(name, "soak miner", flags)
        return LocalMiner(child, Cable(port), plot, cue)

    def _child(
        self, name: str, command: str, flags: dict[str, object], more: str | None = None
    ) -> Child:
        program, verb = command.split()
        flags = flags | {"release": self._release_file, "model": self._settings.model}
        given = [f"--{key.replace('_', '-')}={v}" for key, v in flags.items() if v is not None]
        log_file = private_folder(self._folder / "logs") / f"{name}.log"
        return Child(name, program, [verb, *given, *shlex.split(more or "")], {}, log_file)

    def _write_registry(self) -> None:
        entries = [
            MinerEntry.model_validate(
                {
                    "name": miner.name,
                    "address": load_identity(self._folder / miner.name).address,
                    "url": url_of(LOOPBACK, miner.cable.port),
                }
            )
            for miner in self.miners
        ]
        us = Member(name="soak", address=load_identity(self._state).address)
        self._registry.write(Members(validators=(us,), miners=tuple(entries)))


@contextlib.asynccontextmanager
async def frozen(child: Child) -> AsyncIterator[None]:
    """A frozen process cannot notice that its parent was killed. So it is thawed by a shell that
    waits for a pipe to close, which happens however the soak ends."""
    assert child.process
    thawer = await asyncio.create_subprocess_exec(
        *("sh", "-c", 'read line; kill -CONT "$0"', str(child.process.pid)),
        stdin=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.DEVNULL,
        start_new_session=True,
    )
    child.send(signal.SIGSTOP)
    try:
        yield
    finally:
        await thawer.communicate(b"\n")
