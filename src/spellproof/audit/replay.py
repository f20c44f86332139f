"""Replays the sampling rule on logits that are known only to within an error.

Rounding moves the scores and, with them, the edge of top-k, top-p and min-p. So a token is
explained if it is possibly kept, and possibly beats every token that is surely kept.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from spellproof.protocol.draw import score
from spellproof.protocol.sampling import Sampling

# Margins are searched between these, in logits, to within 6%. The least is ten times the float32
# rounding of a logit of 100; no model's logits span the greatest.
LEAST_MARGIN = 1e-4
GREATEST_MARGIN = 200.0
_HALVINGS = 8

# An engine sums the probabilities for top-p in float32, over the whole vocabulary.
_SHARE_ERROR = 1e-4

# The lowest and the highest logits [vocab], if each may be off by so much.
Bounds = Callable[[float], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Draw:
    """One position of a stream, and the token that the miner says it drew there."""

    sampling: Sampling
    ids: Sequence[int]  # all that came before
    prompt_length: int
    noise: Tensor | None  # [vocab]; none if it cannot be known, so that any kept token will do
    chosen: int

    def margin(self, bounds: Bounds) -> float:
        """The least error between two logits that explains the token."""
        low, high = LEAST_MARGIN, GREATEST_MARGIN
        if self.is_explained(*bounds(low / 2)):
            return 0.0
        for _ in range(_HALVINGS):
            middle = math.sqrt(low * high)
            low, high = (low, middle) if self.is_explained(*bounds(middle / 2)) else (middle, high)
        return low

    def is_explained(self, lowest: Tensor, highest: Tensor) -> bool:
        low, high = (
            score(logits[None], self.sampling, self.ids, self.prompt_length)[0]
            for logits in (lowest, highest)
        )
        if not _possibly_kept(self.chosen, low, high, self.sampling):
            return False
        if self.noise is None:
            return True
        rivals = low + self.noise > high[self.chosen] + self.noise[self.chosen]
        if not rivals.any():
            return True
        # Truncation keeps by score, so if any rival is surely kept, the highest is.
        rival = int(low.masked_fill(~rivals, -math.inf).argmax())
        return not _surely_kept(rival, low, high, self.sampling)


def _possibly_kept(token: int, low: Tensor, high: Tensor, sampling: Sampling) -> bool:
    return _mass_ahead(token, high, low, sampling) - _SHARE_ERROR < sampling.top_p


def _surely_kept(token: int, low: Tensor, high: Tensor, sampling: Sampling) -> bool:
    return _mass_ahead(token, low, high, sampling) + _SHARE_ERROR < sampling.top_p


def _mass_ahead(token: int, own: Tensor, others: Tensor, sampling: Sampling) -> float:
    """The share of probability that outranks `token`, which top-p compares with its limit.

    It is an extreme over the two bounds [vocab]: the token and all behind it take their scores
    from `own`, and those ahead from `others`. It is infinite if min-p or top-k drop the token, and
    minus infinity if nothing can.
    """
    outranks = others > own[token]
    outranks[token] = False
    ahead = others[outranks]
    if sampling.greedy or not len(ahead):
        return -math.inf
    edge = float(ahead.max()) + math.log(sampling.min_p) if sampling.min_p else -math.inf
    if own[token] < edge or 0 < sampling.top_k <= len(ahead):
        return math.inf
    if sampling.top_p == 1:
        return -math.inf
    # Top-p shares out only what min-p and top-k leave, and top-k keeps ties with its last token.
    if 0 < sampling.top_k < len(others):
        edge = max(edge, float(others.topk(sampling.top_k).values[-1]))
    stays = ~outranks & (own >= edge)
    stays[token] = True
    return float(torch.sigmoid(ahead.logsumexp(0) - own[stays].logsumexp(0)))
