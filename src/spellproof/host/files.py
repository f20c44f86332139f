"""State on disk, private to the user and never half written."""

import os
import tempfile
from pathlib import Path

from spellproof.protocol.faults import SetupError
from spellproof.protocol.identity import Identity, generate_pem

IDENTITY_FILE = "identity.pem"


def default_state(program: str) -> Path:
    root = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(root) / "spellproof" / program


def private_folder(path: Path) -> Path:
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"cannot make the folder {path}: {error.strerror}") from None
    return path


def write_private(path: Path, content: bytes) -> None:
    """Replace `path` in one step, with a file that only this user can read."""
    try:
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".", delete=False) as draft:
            draft.write(content)
            draft.flush()
            os.fsync(draft.fileno())
        Path(draft.name).replace(path)
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from None


def read_text(path: Path) -> str:
    """A file that a person wrote, with or without a byte-order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise SetupError(f"{path} is not UTF-8 (byte {error.start}); save it as UTF-8") from None


def load_identity(state: Path) -> Identity:
    """The key in a state folder, made on first use."""
    path = private_folder(state) / IDENTITY_FILE
    if not path.exists():
        write_private(path, generate_pem())
    try:
        return Identity.from_pem(read_text(path).encode())
    except (ValueError, TypeError):
        raise SetupError(f"{path} is not an unencrypted Ed25519 key in PEM form") from None
