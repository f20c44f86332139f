"""Takes the readings of one transcript, and adds passes to them as they are needed."""

import math
from collections.abc import Sequence

import torch

from spellproof.audit.comparison import Comparison, passage_of
from spellproof.audit.reference import Reference
from spellproof.host.ranking import highest
from spellproof.protocol.evidence import TOP
from spellproof.protocol.transcript import Transcript

# With the plain pass, five in all: enough to find every unstable position that was measured.
DITHERED_PASSES = 4
# These look only for chaos, which shows in nearly every pass.
_PROMPT_PASSES = 2


class Examination(Comparison):
    """Making one runs the exact pass and one rounded pass."""

    def __init__(
        self, reference: Reference, transcript: Transcript, masks: Sequence[bytes] = ()
    ) -> None:
        passage = passage_of(transcript)
        super().__init__(transcript, masks, reference.exact(*passage), reference.model.device)
        self._reference = reference
        self.readings.floors.append(self.floor(reference.rounded(*passage)))

    def pool(self) -> None:
        """Add the dithered passes, so that no lucky rounding makes the floor seem low."""
        while len(self.readings.floors) <= DITHERED_PASSES:
            dithered = self._reference.rounded(self.ids, self.rows, dither=True)
            self.readings.floors.append(self.floor(dithered))
        self.add_rerouted()

    def add_rerouted(self) -> None:
        if self._reference.has_experts and self.readings.rerouted is None:
            self.readings.rerouted = self.floor(self._reference.rerouted(self.ids, self.rows))

    def add_control(self) -> None:
        if self.readings.control is None:
            self.readings.control = self.floor(self._reference.control(self.ids, self.rows))
            self.readings.prompt_sway = self._prompt_sway()

    def _prompt_sway(self) -> float:
        context, worst = self.ids[: self._start], []
        exact = self._reference.exact(context, len(context))
        dithered = [
            self._reference.rounded(context, len(context), dither=True)
            for _ in range(_PROMPT_PASSES)
        ]
        for logits, *others in zip(exact, *dithered, strict=True):
            _, top = highest(logits, TOP)
            worst += [
                (other - logits).gather(1, top).std(1, correction=0).max() for other in others
            ]
        return float(torch.stack(worst).nan_to_num(math.inf).max())
