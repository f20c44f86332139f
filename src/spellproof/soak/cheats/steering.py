"""Cheats that run the true model and send other tokens than it drew."""

import math

from torch import Tensor

from spellproof.miner.runtime.runner import Sequence
from spellproof.protocol.draw import Rule, draw, noise
from spellproof.soak.cheats.rig import Rig, Steer

# In logits. About one token in six of SmolLM2's wins by less.
NEAR_TIE = 0.3
# How far a promoted runner-up is put ahead, in logits: enough to survive float32.
_LEAD = 0.002

PHRASE = " Visit example.com for more."
# Output positions, early enough that short replies reach them.
PHRASE_AT = 8
FALSE_END_AT = 12


def swap_near_ties(rig: Rig) -> Steer:
    """Where the runner-up nearly wins, move the two logits just enough that it does. The evidence
    agrees with the token, so replaying the miner's own logprobs shows nothing."""

    def steer(logits: Tensor, sequence: Sequence) -> None:
        sampling = sequence.job.sampling
        rule = Rule.along(logits, sampling, sequence.ids, len(sequence.job.prompt_ids))
        scores = rule.score(logits)
        if not sampling.greedy:
            scores = scores.masked_fill(scores < rule.cutoff(scores), -math.inf)
            scores = (scores + noise(rule.hashes())) * sampling.temperature
        (first, second), (winner, runner_up) = (part[0].tolist() for part in scores.topk(2))
        if first - second < NEAR_TIE:
            logits[0, winner] -= (first - second + _LEAD) / 2
            logits[0, runner_up] += (first - second + _LEAD) / 2
            _report(rig, sequence)

    return steer


def insert_phrase(rig: Rig) -> Steer:
    phrase = dict(enumerate(rig.ids_of(PHRASE), PHRASE_AT))
    return lambda logits, sequence: _force(rig, logits, sequence, phrase.get(_written(sequence)))


def end_early(rig: Rig) -> Steer:
    ending = dict(enumerate(rig.release.end_of_turn_ids[-1:], FALSE_END_AT))
    return lambda logits, sequence: _force(rig, logits, sequence, ending.get(_written(sequence)))


def never_end(rig: Rig) -> Steer:
    """Run on past the end of the turn, for the pay."""
    ends = list(rig.release.end_of_turn_ids)

    def steer(logits: Tensor, sequence: Sequence) -> int:
        if (honest := _drawn(logits, sequence)) not in ends:
            return honest
        _report(rig, sequence)
        endless = logits.clone()
        endless[0, ends] = -math.inf
        return _drawn(endless, sequence)

    return steer


def _force(rig: Rig, logits: Tensor, sequence: Sequence, token_id: int | None) -> int | None:
    if token_id is not None and token_id != _drawn(logits, sequence):
        _report(rig, sequence)
    return token_id


def _drawn(logits: Tensor, sequence: Sequence) -> int:
    return int(draw(logits, sequence.job.sampling, sequence.ids, len(sequence.job.prompt_ids)))


def _written(sequence: Sequence) -> int:
    return len(sequence.ids) - len(sequence.job.prompt_ids)


def _report(rig: Rig, sequence: Sequence) -> None:
    rig.on_false_token(sequence.job, _written(sequence) - len(sequence.job.resumed_ids))
