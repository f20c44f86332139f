"""The mutual handshake, run inside TLS.

Each side signs both nonces, both identities, the release and the hash of the miner's self-signed
certificate. A relay in the middle shows the validator another certificate than the miner signed,
so the handshake fails, and no certificate authority is needed.
"""

import hashlib
from collections.abc import Container
from typing import TypeVar

from spellproof.protocol.faults import ProtocolError
from spellproof.protocol.identity import Identity, statement, verify
from spellproof.protocol.messages import VERSION, Hello, Message, Proof, Refusal, Welcome

NONCE_BYTES = 32

_M = TypeVar("_M", bound=Message)


class ValidatorHandshake:
    """Send `hello`, pass the reply to `prove`, and send the proof."""

    def __init__(
        self,
        identity: Identity,
        *,
        miner: str,
        releases: list[str],
        certificate: bytes,
        nonce: bytes,
    ) -> None:
        self._identity = identity
        self._miner = miner
        self._certificate = certificate
        self.hello = Hello(VERSION, identity.address, releases, nonce)
        self.release = ""  # the miner's, once it is proven

    def prove(self, message: Message) -> Proof:
        welcome = expect(Welcome, message)
        if welcome.miner != self._miner:
            raise ProtocolError(f"miner {welcome.miner} answered in place of {self._miner}")
        if welcome.release not in self.hello.releases:
            raise ProtocolError(f"the miner runs release {welcome.release}, which is not served")
        terms = _terms(self.hello, welcome.miner, welcome.release, welcome.nonce, self._certificate)
        if not verify(self._miner, statement("spellproof miner", terms), welcome.signature):
            raise ProtocolError("the miner's signature does not cover this connection")
        self.release = welcome.release
        return Proof(self._identity.sign(statement("spellproof validator", terms)))


class MinerHandshake:
    """Pass the first message to `welcome`, send the result, and pass the reply to `accept`."""

    def __init__(
        self,
        identity: Identity,
        *,
        validators: Container[str],
        release: str,
        certificate: bytes,
        nonce: bytes,
    ) -> None:
        self._identity = identity
        self._validators = validators
        self._release = release
        self._certificate = certificate
        self._nonce = nonce
        self._validator = ""
        self._terms = b""

    def welcome(self, message: Message) -> Welcome:
        hello = expect(Hello, message)
        if hello.version != VERSION:
            raise ProtocolError(
                f"the validator speaks protocol {hello.version} and the miner speaks {VERSION}"
            )
        if hello.validator not in self._validators:
            raise ProtocolError(f"validator {hello.validator} is not in the miner's registry")
        if self._release not in hello.releases:
            raise ProtocolError(
                f"the miner runs release {self._release} "
                f"and the validator serves {', '.join(hello.releases[:4])}"
            )
        self._validator, miner = hello.validator, self._identity.address
        self._terms = _terms(hello, miner, self._release, self._nonce, self._certificate)
        signature = self._identity.sign(statement("spellproof miner", self._terms))
        return Welcome(miner, self._release, self._nonce, signature)

    def accept(self, message: Message) -> str:
        """The address of the validator, now proven."""
        signature = expect(Proof, message).signature
        if not verify(self._validator, statement("spellproof validator", self._terms), signature):
            raise ProtocolError("the validator's signature does not cover this connection")
        return self._validator


def expect(kind: type[_M], message: Message) -> _M:
    if isinstance(message, Refusal):
        raise ProtocolError(f"the peer refused the link: {message.reason}")
    if not isinstance(message, kind):
        raise ProtocolError(f"expected {kind.__name__} and got {type(message).__name__}")
    return message


def _terms(hello: Hello, miner: str, release: str, miner_nonce: bytes, certificate: bytes) -> bytes:
    return statement(
        f"handshake {hello.version}",
        hello.validator,
        hello.nonce,
        miner,
        miner_nonce,
        release,
        hashlib.sha256(certificate).digest(),
    )
