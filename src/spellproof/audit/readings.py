"""What the passes of the reference measured on one transcript. Numbers only: no threshold is
applied here, so a change of policy needs no new pass. Arrays are [tokens] unless noted."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ids = NDArray[np.int64]
Mask = NDArray[np.bool_]

# A position is judged with the steadiness of this many on each side, the prompt's included.
NEIGHBOURS = 2


@dataclass(frozen=True)
class Distance:
    """How far some logprobs lie from the exact ones, at the ids that the miner reported."""

    shape: Floats  # root mean square, each side centred on its mean
    level: Floats  # root mean square, uncentred, with the chosen token's logprob


@dataclass(frozen=True)
class Claims:
    """The miner's report, against the exact pass."""

    distance: Distance
    worst_logprob: Floats  # the largest error in any one logprob
    omitted: Floats  # how far the best id that it left out lies above the worst that it listed
    chosen: Ids
    winner: Ids  # the token that the exact logits draw
    runner_up: Ids
    lead: Floats  # of the winner over the runner-up, in logits
    flipped: Mask  # the chosen token was kept, and did not win
    margin: Floats  # the error in logits that would explain the chosen token
    own_margin: Floats  # the same, in the miner's own logprobs


@dataclass(frozen=True)
class Floor:
    """One honest low-precision pass, against the exact pass."""

    distance: Distance
    # Like `shape`, but at the reference's own top ids, which no miner chooses.
    sway: Floats  # [up to NEIGHBOURS positions of the prompt + tokens]
    stray: Floats  # the larger error of the chosen token and the winner, which may be rare tokens
    offset: Floats  # the error that all logits share


@dataclass
class Readings:
    claims: Claims
    # The part of `offset` that reaches a draw: only the repetition penalty reads raw logits.
    offset_weight: float
    floors: list[Floor] = field(default_factory=list)
    control: Floor | None = None
    rerouted: Floor | None = None  # of a mixture of experts, with its close choices turned
    prompt_sway: float = 0.0  # the worst anywhere in the prompt; measured with the control
    # Where a grammar allows too few tokens to fill the top list, and so to measure a ratio on.
    narrow: Mask | None = None
