"""The msgpack frames of a link. Decoding checks every type, so a handler gets no surprises."""

from enum import StrEnum
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from spellproof.protocol.faults import MissReason, ProtocolError
from spellproof.protocol.job import Job
from spellproof.protocol.sampling import TokenId

VERSION = 1
LINK_PATH = "/link"

# A job with a million prompt ids takes 5 MB, and a step of 4,096 streams under 1 MB.
MAX_FRAME_BYTES = 8 * 2**20
MAX_SLOTS = 4096
MAX_RELEASES = 64

Hex32 = Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]
Nonce = Annotated[bytes, Meta(min_length=32, max_length=32)]
Signature = Annotated[bytes, Meta(max_length=64)]
Remark = Annotated[str, Meta(max_length=500)]
StreamId = Annotated[int, Meta(ge=0)]


class Message(Struct, frozen=True, tag=True):
    """Unknown fields are skipped, so a later version can add some."""


# The handshake, in order. Either side may send a `Refusal` in place of its next message.


class Hello(Message, frozen=True):
    version: int
    validator: Hex32
    releases: Annotated[list[Hex32], Meta(max_length=MAX_RELEASES)]
    nonce: Nonce


class Welcome(Message, frozen=True):
    miner: Hex32
    release: Hex32  # the one of them that it runs
    nonce: Nonce
    signature: Signature


class Proof(Message, frozen=True):
    signature: Signature


class Refusal(Message, frozen=True):
    reason: Remark


# From the validator.


class Generate(Message, frozen=True):
    stream: StreamId
    job: Job


class Cancel(Message, frozen=True):
    stream: StreamId


class Miss(Struct, frozen=True):
    at: float  # Unix time
    reason: MissReason
    detail: Remark


class Report(Message, frozen=True):
    """How the validator sees this miner, for the miner's operator."""

    standing: Remark
    explanation: Remark
    misses: Annotated[list[Miss], Meta(max_length=20)]
    settled_pay: int  # in millionths of a credit, like the next
    unsettled_pay: int


# From the miner.


class Grant(Message, frozen=True):
    """What this link may ask for, until the next grant. The first one completes the handshake.

    A grant of no slots announces a drain: open streams finish, and no more are sent.
    """

    slots: Annotated[int, Meta(ge=0, le=MAX_SLOTS)]
    context_length: Annotated[int, Meta(ge=1)]
    seeded: bool = True  # draws by the shared rule; otherwise it is sent greedy jobs only
    resumes: bool = True  # counts `resumed_ids` as output in the penalties and the grammar
    constrains: bool = True  # masks by the shared rule; otherwise it is sent no grammar


class Step(Message, frozen=True):
    """One engine step for all streams, as columns with one entry per token."""

    streams: list[StreamId]
    ids: list[TokenId]
    spellings: list[bytes]
    evidence: bytes  # one `evidence.ROW` per token


class Cause(StrEnum):
    DONE = "done"  # the job is complete, or was cancelled
    REFUSED = "refused"
    FAILED = "failed"


class End(Message, frozen=True):
    """The last word on a stream. It frees the slot and, whatever the cause, signs all sent."""

    stream: StreamId
    cause: Cause
    signature: Signature
    detail: Remark = ""


FromValidator = Hello | Proof | Refusal | Generate | Cancel | Report
FromMiner = Welcome | Refusal | Grant | Step | End

encode = msgspec.msgpack.Encoder().encode

_T = TypeVar("_T")
_from_validator: msgspec.msgpack.Decoder[FromValidator] = msgspec.msgpack.Decoder(FromValidator)
_from_miner: msgspec.msgpack.Decoder[FromMiner] = msgspec.msgpack.Decoder(FromMiner)


def decode_from_validator(frame: bytes) -> FromValidator:
    return _decode(_from_validator, frame)


def decode_from_miner(frame: bytes) -> FromMiner:
    return _decode(_from_miner, frame)


def _decode(decoder: msgspec.msgpack.Decoder[_T], frame: bytes) -> _T:
    try:
        return decoder.decode(frame)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ProtocolError(f"garbled frame: {str(error)[:200]}") from None
