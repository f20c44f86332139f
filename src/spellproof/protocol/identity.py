"""Ed25519 identities. An address is the public key in lower-case hex."""

from typing import Annotated, Self

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from pydantic import StringConstraints

Address = Annotated[str, StringConstraints(to_lower=True, pattern=r"^[0-9a-fA-F]{64}$")]


class Identity:
    """A private key and the address by which peers know it."""

    def __init__(self, key: Ed25519PrivateKey) -> None:
        self._key = key
        self.address = key.public_key().public_bytes_raw().hex()

    @classmethod
    def generate(cls) -> Self:
        return cls(Ed25519PrivateKey.generate())

    @classmethod
    def from_pem(cls, pem: bytes) -> Self:
        key = serialization.load_pem_private_key(pem, password=None)
        if not isinstance(key, Ed25519PrivateKey):
            raise ValueError("the key is not an Ed25519 key")
        return cls(key)

    def to_pem(self) -> bytes:
        return self._key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )

    def sign(self, statement: bytes) -> bytes:
        return self._key.sign(statement)


def verify(address: str, statement: bytes, signature: bytes) -> bool:
    """Whether the holder of `address` signed `statement`."""
    try:
        Ed25519PublicKey.from_public_bytes(bytes.fromhex(address)).verify(signature, statement)
    except (InvalidSignature, ValueError):
        return False
    return True


def statement(purpose: str, *parts: str | bytes) -> bytes:
    """Bytes to sign. Each part carries its length, so no two statements share an encoding."""
    fields = [part.encode() if isinstance(part, str) else part for part in (purpose, *parts)]
    return b"".join(len(field).to_bytes(8, "little") + field for field in fields)
