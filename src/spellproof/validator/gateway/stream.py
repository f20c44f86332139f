"""One job on one miner, as a state machine with no I/O and no clock."""

from typing import NamedTuple, Protocol

from spellproof.protocol.faults import MinerFault, MissReason
from spellproof.protocol.job import Job, Token
from spellproof.protocol.messages import Cause, End
from spellproof.protocol.receipt import Receipt
from spellproof.protocol.release import Release
from spellproof.protocol.transcript import Finish, finish_of
from spellproof.validator.policy.standing import Missed
from spellproof.validator.store.records import Content, Work

# Enough of a false spelling to recognise it by.
_BYTES_QUOTED = 32


class Terms(NamedTuple):
    """What every stream of a validator is held to."""

    validator: str
    release: Release
    spellings: list[bytes]
    stall_seconds: float
    slowest_output: float  # tokens per second, like the next
    slowest_prefill: float


class Listener(Protocol):
    def on_token(self, stream: "Stream", token: Token) -> None:
        """A token has passed the spelling check."""

    def on_settled(self, stream: "Stream") -> None:
        """The stream's tokens, receipt and fault are final."""


class Stream:
    __slots__ = (
        "_counted", "_evidence", "_listener", "_misspelled", "_patience", "_room", "_silence",
        "_spellings", "_stop_ids", "_surplus", "_terms", "cancelled", "fault", "finish", "job",
        "miner", "prefill_seconds", "receipt", "release", "settled", "started_at", "token_ids",
    )  # fmt: skip

    def __init__(
        self, job: Job, listener: Listener, terms: Terms, *, miner: str, started_at: float
    ) -> None:
        self.job = job
        self.miner = miner
        self.release = terms.release.id
        self.started_at = started_at
        self.token_ids: list[int] = []
        self.finish: Finish | None = None
        self.cancelled = False
        self.settled = False
        self.receipt: Receipt | None = None
        self.fault: MinerFault | None = None
        # Time that the link's streams may wait for this one's prompt.
        self.prefill_seconds = (len(job.prompt_ids) + len(job.resumed_ids)) / terms.slowest_prefill
        self._listener = listener
        self._terms = terms
        self._spellings = terms.spellings
        self._stop_ids = job.stop_ids(terms.release)
        self._room = job.room
        self._evidence: list[bytes] = []
        self._misspelled: tuple[int, bytes] | None = None
        self._surplus = 0
        self._patience = terms.stall_seconds
        self._counted = 0
        self._silence = 0.0

    def accept(self, token: Token) -> None:
        """Take the miner's next token. Raises `MinerFault` only if the whole link must go."""
        if self.finish or self.settled:
            return self._turn_away()
        token_id, spellings = token.id, self._spellings
        if token_id >= len(spellings) or spellings[token_id] != token.spelling:
            return self._misspell(token_id, token.spelling)
        self.token_ids.append(token_id)
        self._evidence.append(token.evidence)
        if token_id in self._stop_ids or len(self.token_ids) == self._room:
            self.finish = finish_of(self.job, self.token_ids, self._terms.release)
        if not self.cancelled:
            self._listener.on_token(self, token)
        return None

    def end(self, end: End, *, draining: bool) -> None:
        """A miner that has announced a drain may hand back unfinished work, if it signs it."""
        if self.settled:
            return
        receipt = Receipt(
            job=self.job.id,
            miner=self.miner,
            validator=self._terms.validator,
            release=self.release,
            signature=end.signature.hex(),
        )
        if not receipt.covers(self.job, self.token_ids, self._joined_evidence()):
            self.fail(MissReason.UNSIGNED, "the receipt does not cover the tokens that were sent")
            return
        self.receipt = receipt
        if self.finish or self.cancelled or draining:
            self.settle()
        elif end.cause is Cause.REFUSED:
            self.fail(MissReason.REFUSED_SLOT, f"the miner refused a granted slot: {end.detail}")
        elif end.cause is Cause.FAILED:
            self.fail(MissReason.ENGINE_FAILED, f"the miner's engine failed: {end.detail}")
        else:
            self.fail(MissReason.ENDED_EARLY, "the stream ended with no stop id and room left")

    def tick(self, seconds: float, *, prefilling: bool) -> None:
        """Patience runs down with time and is earned back by tokens, so that one rule covers
        silence and dripping. It stands still while the miner has a prompt to read."""
        new, self._counted = len(self.token_ids) - self._counted, len(self.token_ids)
        self._silence = 0 if new else self._silence + seconds
        signing = self.finish or self.cancelled
        earned = new / self._terms.slowest_output
        spent = 0 if prefilling and not signing else seconds
        self._patience = min(self._patience + earned - spent, self._terms.stall_seconds)
        if self._patience > 0:
            return
        if signing:
            self.fail(MissReason.UNSIGNED, "no receipt came")
        elif self._silence >= self._terms.stall_seconds / 2:
            self.fail(MissReason.TIMEOUT, f"no token came for {self._silence:.1f} s")
        else:
            slowest = self._terms.slowest_output
            self.fail(MissReason.TOO_SLOW, f"tokens came slower than {slowest:g} a second")

    def cancel(self) -> None:
        """Nothing more is passed on. Tokens already under way are still kept for the receipt."""
        self.cancelled = True
        self._patience = self._terms.stall_seconds

    def fail(self, reason: MissReason, detail: str) -> None:
        if not self.settled:
            self.fault = MinerFault(reason, detail)
            self.settle()

    def settle(self) -> None:
        if not self.settled:
            self.settled = True
            self._listener.on_settled(self)

    @property
    def clean(self) -> bool:
        """Whether this work can be paid."""
        return self.receipt is not None and self.fault is None

    def work(self, reply: str | None, now: float) -> Work:
        """The record of this stream, with no pay and no audit yet."""
        fault = self.fault
        return Work(
            reply=reply,
            miner=self.miner,
            release=self.release,
            started_at=self.started_at,
            content=Content(
                job=self.job,
                token_ids=self.token_ids,
                evidence=self._joined_evidence(),
                misspelled=self._misspelled,
            ),
            receipt=self.receipt,
            miss=Missed(at=now, reason=fault.reason, detail=str(fault)) if fault else None,
        )

    def _joined_evidence(self) -> bytes:
        self._evidence = [b"".join(self._evidence)]
        return self._evidence[0]

    def _misspell(self, token_id: int, spelling: bytes) -> None:
        # The id and its bytes are a caller's text, so they go with the content and not in the log.
        self._misspelled = token_id, spelling[:_BYTES_QUOTED]
        self.fail(
            MissReason.MISSPELLED,
            f"the ids do not spell the completion at token {len(self.token_ids)}",
        )

    def _turn_away(self) -> None:
        self._surplus += 1
        self.fail(MissReason.OVERRUN, "tokens came after the job was complete")
        if self._surplus > self._room:
            raise MinerFault(MissReason.OVERRUN, "the miner sends far more than was asked")
