"""The screen: one pass, and every check against a forecast floor. It can only clear a transcript.
One that it does not clear is audited in full, as if it had not been screened."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from spellproof.audit.calibration import Screen
from spellproof.audit.comparison import Comparison, passage_of
from spellproof.audit.forecast import traits
from spellproof.audit.readings import Distance, Floats, Floor, Readings
from spellproof.audit.reference import Passage, Reference
from spellproof.protocol.transcript import Transcript

# The ids in one pass, with padding: enough to keep the matrix units busy.
_BATCH_IDS = {"cpu": 2400, "cuda": 8192}
# A passage joins a batch if it has this share of the longest one's ids.
_LEAST_FILL = 0.85
# A caller's job is flagged at twice as many units as the screen allows, and a measured unit is at
# least the typical sway. With this cap, no forecast can excuse a token that would be flagged.
_MOST_SWAY = 1.8


@dataclass(frozen=True)
class Glance:
    """What one fine pass read of a transcript. Numbers only, like `Readings`."""

    readings: Readings  # with no floor
    traits: Floats  # [rows, traits]

    @classmethod
    def of(cls, comparison: Comparison, norms: Floats) -> Self:
        top_logits = comparison.top_logits.cpu().double().numpy()
        return cls(comparison.readings, traits(norms, top_logits, len(comparison.ids)))

    def with_forecast(self, screen: Screen, typical_sway: float) -> Readings:
        tokens = len(self.readings.claims.chosen)
        sway, level = screen.shape.floor(self.traits), screen.level.floor(self.traits)
        distance, none = Distance(sway[-tokens:], level[-tokens:]), np.zeros(tokens)
        sway = sway.clip(max=_MOST_SWAY * typical_sway)
        return replace(self.readings, floors=[Floor(distance, sway, stray=none, offset=none)])


def compare_finely(
    reference: Reference, transcripts: Sequence[Transcript], masks: Sequence[Sequence[bytes]]
) -> Iterator[tuple[int, Comparison, Glance]]:
    """Each with its index, in the order of their batches."""
    passages, device = [*map(passage_of, transcripts)], reference.model.device
    for batch in _batches(passages, _BATCH_IDS[device.type]):
        for at, fine in zip(batch, reference.fine([passages[at] for at in batch]), strict=True):
            comparison = Comparison(transcripts[at], masks[at], fine.logits, device)
            yield at, comparison, Glance.of(comparison, fine.norms.cpu().double().numpy())


def _batches(passages: Sequence[Passage], most_ids: int) -> Iterator[list[int]]:
    lengths = [len(passage.ids) for passage in passages]
    waiting = sorted(range(len(passages)), key=lambda at: -lengths[at])
    while waiting:
        longest = lengths[waiting[0]]
        candidates = waiting[: max(1, most_ids // longest)]
        yield (batch := [at for at in candidates if lengths[at] >= _LEAST_FILL * longest])
        del waiting[: len(batch)]
