"""A private PostgreSQL server for tests and benchmarks, from Debian's programs."""

import os
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path

from spellproof.host.listener import LOOPBACK, free_port


def programs() -> Path | None:
    found = shutil.which("pg_ctl") or max(
        Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"), default=None
    )
    return found and Path(found).resolve().parent


class Postgres:
    def __init__(self) -> None:
        # PostgreSQL refuses to run as root.
        self._user = "postgres" if os.geteuid() == 0 else None
        self._folder = Path(tempfile.mkdtemp(prefix="spellproof-postgres-"))
        if self._user:
            shutil.chown(self._folder, self._user)
        self.port = free_port()
        self._run("initdb", "--username=spellproof", "--auth=trust", "--no-sync", "-E", "UTF8")
        self.start()

    def start(self) -> None:
        options = f"-h {LOOPBACK} -p {self.port} -k {self._folder}"
        self._run("pg_ctl", "start", "--wait", "-l", "log", "-o", options)

    def stop(self, mode: str = "fast") -> None:
        self._run("pg_ctl", "stop", "--wait", "--mode", mode)

    def remove(self) -> None:
        self.stop("immediate")
        shutil.rmtree(self._folder)

    def new_database(self) -> str:
        name = f"test_{uuid.uuid4().hex}"
        self._run("createdb", "-h", LOOPBACK, "-p", str(self.port), "-U", "spellproof", name)
        return f"postgresql://spellproof@{LOOPBACK}:{self.port}/{name}"

    def _run(self, program: str, *arguments: str) -> None:
        subprocess.run(
            [programs() / program, *arguments],
            env=os.environ | {"PGDATA": str(self._folder / "data")},
            cwd=self._folder,
            user=self._user,
            check=True,
            stdout=subprocess.DEVNULL,
        )
