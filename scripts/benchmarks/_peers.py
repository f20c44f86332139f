"""Peers are installed on first use, each in an environment of its own."""

import os
import subprocess
import sys
from pathlib import Path

_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "spellproof" / "peers"


def programs_of(requirement: str) -> Path | None:
    """The `bin` folder of an environment that has `requirement`, or none if it will not install."""
    folder = _CACHE / requirement.partition("[")[0].replace("==", "-")
    if not (folder / "installed").exists():
        print(f"Installing the peer {requirement} in {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        pip = subprocess.run([folder / "bin" / "pip", "install", requirement], capture_output=True)
        if pip.returncode:
            print(f"{requirement} does not install here, and is left out", file=sys.stderr)
            return None
        (folder / "installed").touch()
    return folder / "bin"
