"""Identities. An address is the public key in lower-case hex.

Keys are Ed25519, except that a Bittensor hotkey may be sr25519. A signature shows which it is, so
messages, receipts and bundles have one form for both.
"""

import hashlib
from collections.abc import Callable, Iterator
from functools import cache
from types import ModuleType
from typing import Annotated, Self

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from nacl.exceptions import BadSignatureError
from nacl.signing import VerifyKey
from pydantic import StringConstraints

Address = Annotated[str, StringConstraints(to_lower=True, pattern=r"^[0-9a-fA-F]{64}$")]

BITTENSOR_EXTRA = "the extra: pip install '.[bittensor]'"


class Identity:
    """The means to sign, and the address by which peers know the signer."""

    def __init__(self, public_key: bytes, sign: Callable[[bytes], bytes]) -> None:
        self.address = public_key.hex()
        self.sign = sign

    @classmethod
    def generate(cls) -> Self:
        return cls.from_pem(generate_pem())

    @classmethod
    def from_pem(cls, pem: bytes) -> Self:
        key = serialization.load_pem_private_key(pem, password=None)
        if not isinstance(key, Ed25519PrivateKey):
            raise ValueError("the key is not an Ed25519 key")
        return cls(key.public_key().public_bytes_raw(), key.sign)


def generate_pem() -> bytes:
    return Ed25519PrivateKey.generate().private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def verify(address: str, statement: bytes, signature: bytes) -> bool:
    """Whether the holder of `address` is known to have signed `statement`. See `can_verify`."""
    try:
        public_key = bytes.fromhex(address)
        if _is_sr25519(signature) and (keys := _hotkeys()):
            signer = keys.ss58_encode(public_key)
            return bool(keys.verify(statement, signature, signer, keys.CRYPTO_SR25519))
        # libsodium takes half of OpenSSL's time, and refuses the keys for which anyone can sign.
        VerifyKey(public_key).verify(statement, signature)
    except (BadSignatureError, ValueError):
        return False
    return True


def can_verify(signature: str) -> bool:
    """Given in hex. False for sr25519 without the Bittensor extra, which `verify` then refuses."""
    try:
        return not _is_sr25519(bytes.fromhex(signature)) or _hotkeys() is not None
    except ValueError:
        return True


def statement(purpose: str, *parts: str | bytes) -> bytes:
    """Bytes to sign. Each part carries its length, so no two statements share an encoding."""
    return b"".join(_framed(purpose, *parts))


def statement_hash(purpose: str, *parts: str | bytes) -> bytes:
    """The SHA-256 of that statement, with no copy made of a large part."""
    digest = hashlib.sha256()
    for piece in _framed(purpose, *parts):
        digest.update(piece)
    return digest.digest()


def _framed(*parts: str | bytes) -> Iterator[bytes]:
    for part in parts:
        field = part.encode() if isinstance(part, str) else part
        yield len(field).to_bytes(8, "little")
        yield field


def _is_sr25519(signature: bytes) -> bool:
    """sr25519 sets the last bit for this very purpose. In Ed25519 it is always clear."""
    return len(signature) == 64 and signature[-1] >= 0x80


@cache
def _hotkeys() -> ModuleType | None:
    try:
        from bittensor import sp_core
    except ImportError:
        return None
    return sp_core
