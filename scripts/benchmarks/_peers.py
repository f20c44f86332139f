"""Peers are installed on first use, each in an environment of its own."""

import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "spellproof"


def programs_of(requirement: str, mend: Callable[[Path], None] | None = None) -> Path | None:
    """The `bin` folder of an environment that has `requirement`, or none if it will not install.
    `mend` is given a new environment before its first use."""
    folder = CACHE / "peers" / requirement.partition("[")[0].replace("==", "-")
    if not (folder / "installed").exists():
        print(f"Installing the peer {requirement} in {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        pip = subprocess.run([folder / "bin" / "pip", "install", requirement], capture_output=True)
        if pip.returncode:
            print(f"{requirement} does not install here, and is left out", file=sys.stderr)
            return None
        if mend:
            mend(folder)
        (folder / "installed").touch()
    return folder / "bin"
