"""Reference vectors: the reference's logits along a few fixed replies.

An engine that is given the same job writes the same reply, up to some near-tie. As far as it does,
these logits are all that an audit would compute, so the audit can judge it with no model loaded.
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal, Self

import msgspec
import numpy as np
import torch
from msgspec import Struct
from torch import Tensor

from spellproof.audit.decode import decode
from spellproof.audit.examination import DITHERED_PASSES
from spellproof.audit.readings import NEIGHBOURS
from spellproof.audit.reference import Reference
from spellproof.host.files import read_text, write_private
from spellproof.protocol.faults import SetupError
from spellproof.protocol.job import Job
from spellproof.protocol.release import Release

_SHIPPED = Path(__file__).with_name("shipped_vectors")

# The logits kept at each position. An honest engine's top 20 lie well within them, and so does
# every token that a trial's top-k keeps.
KEPT = 64

# The plain rounded pass and the dithered ones. A trial is judged as a probe, with no control.
_ROUNDED_PASSES = 1 + DITHERED_PASSES


class Trial(Struct, frozen=True, kw_only=True):
    """A job, and the reference's passes over one reply. Rows begin `NEIGHBOURS` before the reply.
    The last of `KEPT + 1` columns is the logit that all other tokens would share evenly."""

    job: Job
    reply: list[int]
    top_ids: bytes  # [rows, KEPT] uint32
    exact: bytes  # [rows, KEPT + 1] float32
    errors: bytes  # [rounded passes, rows, KEPT + 1] float16, from `exact`
    rerouted: bool = False  # `errors` ends with one more pass, that of a mixture of experts

    @classmethod
    def record(cls, reference: Reference, job: Job) -> Self:
        reply = decode(reference, [job])[0].token_ids
        ids, rows = [*job.prompt_ids, *reply[:-1]], NEIGHBOURS + len(reply)
        logits = torch.cat([*reference.exact(ids, rows)])
        top_ids = logits.topk(KEPT).indices
        exact = _condense(logits, top_ids)
        passes = [reference.rounded(ids, rows, dither=n > 0) for n in range(_ROUNDED_PASSES)]
        if reference.has_experts:
            passes.append(reference.rerouted(ids, rows))
        errors = torch.stack([_condense(torch.cat([*each]), top_ids) - exact for each in passes])
        return cls(
            job=job,
            reply=reply,
            top_ids=top_ids.cpu().numpy().astype("<u4").tobytes(),
            exact=exact.cpu().numpy().astype("<f4").tobytes(),
            errors=errors.cpu().numpy().astype("<f2").tobytes(),
            rerouted=reference.has_experts,
        )

    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        """`top_ids`, `exact` and `errors`. Raises `ValueError` if one has another size."""

        def read(raw: bytes, dtype: str, *shape: int) -> Tensor:
            return torch.from_numpy(np.frombuffer(raw, dtype).reshape(shape).astype(float))

        rows = NEIGHBOURS + len(self.reply)
        return (
            read(self.top_ids, "<u4", rows, KEPT).long(),
            read(self.exact, "<f4", rows, KEPT + 1).float(),
            read(self.errors, "<f2", _ROUNDED_PASSES + self.rerouted, rows, KEPT + 1).float(),
        )

    def shared_with(self, token_ids: Sequence[int]) -> int:
        """How many of an engine's tokens can be judged: those through the first that differs."""
        pairs = enumerate(zip(token_ids, self.reply, strict=False))
        ends = (index + 1 for index, (theirs, ours) in pairs if theirs != ours)
        return next(ends, min(len(token_ids), len(self.reply)))


class Vectors(Struct, frozen=True, kw_only=True):
    format: Literal[1] = 1
    release: str  # its id
    trials: list[Trial]


class RecordedReference(Reference):
    """Plays back one trial's passes, for a reply that is the trial's up to its last token."""

    def __init__(self, trial: Trial, release: Release) -> None:
        self.release = release
        self._top_ids, self._exact, errors = trial.tensors()
        self._plain, *dithered = errors[:_ROUNDED_PASSES]
        self.has_experts, self._rerouted = trial.rerouted, errors[-1]
        self._dithered = iter(dithered)
        # An examination asks of the model only where its tensors live.
        self.model = self._exact  # type: ignore[assignment]

    def exact(self, ids: Sequence[int], rows: int) -> Iterator[Tensor]:
        return self._expand(self._exact, rows)

    def rounded(
        self, ids: Sequence[int], rows: int, *, dither: bool = False, alter: object = None
    ) -> Iterator[Tensor]:
        return self._expand(self._exact + (next(self._dithered) if dither else self._plain), rows)

    def rerouted(self, ids: Sequence[int], rows: int) -> Iterator[Tensor]:
        return self._expand(self._exact + self._rerouted, rows)

    def _expand(self, condensed: Tensor, rows: int) -> Iterator[Tensor]:
        logits = condensed[:rows, KEPT:].repeat(1, self.release.vocab_size)
        yield logits.scatter_(1, self._top_ids[:rows], condensed[:rows, :KEPT])


def record_vectors(
    path: Path,
    reference: Reference,
    jobs: Sequence[Job],
    advance: Callable[[], object] = lambda: None,
) -> None:
    """`advance` is called after each job."""
    trials = []
    for job in jobs:
        trials.append(Trial.record(reference, job))
        advance()
    vectors = Vectors(release=reference.release.id, trials=trials)
    write_private(path, msgspec.json.encode(vectors) + b"\n")


def shipped_vectors(release: Release) -> Path | None:
    path = _SHIPPED / f"{release.id[:16]}.json"
    return path if path.exists() else None


def read_vectors(path: Path, release: Release) -> Vectors:
    try:
        vectors = msgspec.json.decode(read_text(path), type=Vectors)
        for trial in vectors.trials:
            trial.tensors()
    except (msgspec.DecodeError, ValueError) as error:
        raise SetupError(f"{path} does not hold reference vectors: {error}") from None
    if vectors.release != release.id:
        raise SetupError(f"{path} is for release {vectors.release}, and this is {release.id}")
    return vectors


def _condense(logits: Tensor, top_ids: Tensor) -> Tensor:
    """[rows, KEPT + 1], from which `_expand` makes logits with the same softmax at `top_ids`."""
    rest = logits.scatter(1, top_ids, -torch.inf).logsumexp(1, keepdim=True)
    return torch.cat([logits.gather(1, top_ids), rest - np.log(logits.shape[1] - KEPT)], dim=1)
