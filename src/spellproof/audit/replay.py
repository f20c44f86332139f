"""Replays the sampling rule on logits that are known only to within an error.

Rounding moves the scores and, with them, the edge of top-k, top-p and min-p. So a token is
explained if it is possibly kept, and possibly beats every token that is surely kept.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from spellproof.host.ranking import highest
from spellproof.protocol.draw import Row, Rule, noise, score
from spellproof.protocol.evidence import TOP
from spellproof.protocol.sampling import UNSEEDED, Sampling

# Margins are searched between these, in logits, to within 6%. The least is ten times the float32
# rounding of a logit of 100; no model's logits span the greatest.
LEAST_MARGIN = 1e-4
GREATEST_MARGIN = 200.0
_HALVINGS = 8

# An engine sums the probabilities for top-p in float32, over the whole vocabulary.
_SHARE_ERROR = 1e-4

# In a replay on the miner's own logprobs, the tokens that it did not list may be off by this many
# logits, and by this many times its worst listed error. The replay on the reference binds them.
_UNLISTED_ERROR = 1.0
_UNLISTED_FACTOR = 3.0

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


class _Race(NamedTuple):
    totals: Tensor  # [tokens, places], the best first
    token_ids: Tensor
    kept: Tensor  # [tokens]: truncation keeps the chosen token
    unexplained: list[int]  # the rows at which the chosen token is not the draw


def replay(
    sampling: Sampling,
    ids: Sequence[int],
    prompt_length: int,
    logits: Tensor,  # [tokens, vocab], exact; the last row follows all of `ids`
    listed: Tensor,  # [tokens, TOP + 1]: the miner's top ids, and then its chosen token
    reported: Tensor,  # [tokens, TOP + 1]: its logits for them, NaN where it stated none
) -> dict[str, Tensor]:
    """Replay consecutive draws on the exact logits and on the miner's own. The keys are fields of
    `Claims`, with the exact logits of the chosen token and the winner."""
    chosen = listed[:, -1]
    seen = len(ids) - len(logits) + 1  # how many ids the first row has seen
    replayable = sampling.greedy or sampling.seed != UNSEEDED
    is_noisy = replayable and not sampling.greedy

    def race(rows: Sequence[int], logits: Tensor, places: int) -> _Race:
        rule = Rule([Row(sampling, ids, prompt_length, seen + row) for row in rows], logits)
        scores, runner = rule.score(logits), chosen[[*rows], None]
        lowest, at_chosen = rule.cutoff(scores), scores.gather(1, runner)
        kept = (at_chosen.isfinite() & ~(at_chosen < lowest))[:, 0]
        if not is_noisy:
            totals, token_ids = highest(scores, places)
        else:
            totals, token_ids = rule.race(scores, lowest, places)
            totals, order = totals.topk(places)
            token_ids = token_ids.gather(1, order)
            at_chosen += noise(rule.hashes(runner))
        lost = ~kept | (at_chosen[:, 0] < totals[:, 0]) if replayable else ~kept
        return _Race(totals, token_ids, kept, [*compress(rows, lost.tolist())])

    def draw(row: int) -> Draw:
        before, known = ids[: seen + row], torch.zeros_like(logits[row])
        if is_noisy:
            known = noise(Rule.along(known[None], sampling, before, prompt_length).hashes()[0])
        return Draw(
            sampling, before, prompt_length, known if replayable else None, int(chosen[row])
        )

    best = race(range(len(logits)), logits, 2)
    winner, runner_up = best.token_ids.unbind(1)
    margin, own_margin = logits.new_zeros(2, len(logits))
    for row in best.unexplained:
        margin[row] = draw(row).margin(_around(logits[row]))

    lead = (best.totals[:, 0] - best.totals[:, 1]) * (sampling.temperature or 1)
    unstated, exact = reported.isnan(), logits.gather(1, listed)
    reported = torch.where(unstated, exact, reported)
    # The miner's own logits cannot overturn a lead of twice their error, unless by truncation.
    penalty = sampling.repetition_penalty
    error = (reported - exact).abs().amax(1) * max(penalty, 1 / penalty)
    decided = (chosen == winner) & (lead > 2 * error) & (not sampling.truncates)
    if rows := (~decided).nonzero()[:, 0].tolist():
        own = logits[rows].clamp_(max=reported[rows, :TOP].amin(1, keepdim=True))
        for row in race(rows, own.scatter_(1, listed[rows], reported[rows]), 1).unexplained:
            stated = ~unstated[row]
            bounds = _around_report(logits[row], listed[row, stated], reported[row, stated])
            own_margin[row] = draw(row).margin(bounds)

    return {
        "winner": winner,
        "runner_up": runner_up,
        "lead": lead if replayable else torch.full_like(lead, math.inf),
        "flipped": best.kept & (chosen != winner) & replayable,
        "duel_logits": logits.gather(1, torch.stack([chosen, winner], dim=1)),
        "margin": margin,
        "own_margin": own_margin,
    }


def _around(logits: Tensor) -> Bounds:
    return lambda error: (logits - error, logits + error)


def _around_report(logits: Tensor, ids: Tensor, reported: Tensor) -> Bounds:
    """Bounds on the miner's own logits: tight at the `ids` that it listed, and loose elsewhere."""
    loose = _UNLISTED_ERROR + _UNLISTED_FACTOR * (reported - logits[ids]).abs().max()
    ceiling = reported[:TOP].min()
    low, high = (logits - loose).clamp_(max=ceiling), (logits + loose).clamp_(max=ceiling)
    return lambda error: (
        low.index_put((ids,), reported) - error,
        high.index_put((ids,), reported) + error,
    )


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
    if not sampling.truncates:
        return -math.inf
    outranks = others > own[token]
    outranks[token] = False
    ahead = others[outranks]
    if not len(ahead):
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
