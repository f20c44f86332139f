"""Sets a miner's report beside one precise pass. Each block of logits is reduced, then let go."""

import math
from collections.abc import Iterator, Sequence

import torch
from msgspec.structs import replace
from torch import Tensor

from spellproof.audit.readings import NEIGHBOURS, Claims, Distance, Floats, Floor, Readings
from spellproof.audit.reference import Passage
from spellproof.audit.replay import replay
from spellproof.host.ranking import highest
from spellproof.protocol.evidence import BARRED, TOP
from spellproof.protocol.grammar import barred
from spellproof.protocol.sampling import LOWEST_TEMPERATURE
from spellproof.protocol.transcript import Transcript

# A CPU reduces this many logits at a time, which stay in its cache.
_CPU_LOGITS = 2**22

# Reported logprobs are held within this, so that no square of one overflows. vLLM's least is -9999.
_LOGPROB_BOUND = 1e4

# The logit of a token that a grammar bars. No penalty brings it near another, and unlike minus
# infinity it can be subtracted from itself.
_BARRED_LOGIT = -1e30


def passage_of(transcript: Transcript) -> Passage:
    """Its rows are those of the reply, after a few of the prompt."""
    context = [*transcript.prompt_ids, *transcript.resumed_ids]
    lead_in = min(NEIGHBOURS, len(context) - 1)
    return Passage([*context, *transcript.token_ids[:-1]], lead_in + len(transcript.token_ids))


class Comparison:
    """Its `readings` have no floor yet. The transcript is well formed."""

    def __init__(
        self,
        transcript: Transcript,
        masks: Sequence[bytes],
        precise: Iterator[Tensor],
        device: torch.device,
    ) -> None:
        """`precise` is a pass over the transcript's passage. Under a grammar, `masks` has one for
        each token, which allows that token."""
        self._masks = masks
        self._transcript = transcript
        self._sampling = sampling = transcript.sampling
        if 0 < sampling.temperature < LOWEST_TEMPERATURE:
            self._sampling = replace(sampling, temperature=LOWEST_TEMPERATURE)
        self.ids, self.rows = passage_of(transcript)
        self._start = len(transcript.prompt_ids) + len(transcript.resumed_ids)
        self._lead_in = self.rows - len(transcript.token_ids)

        # The columns of `_listed` are the reported top ids and then the chosen token.
        listed = zip(transcript.top_ids, transcript.token_ids, strict=True)
        self._listed = torch.tensor([[*top, chosen] for top, chosen in listed], device=device)
        self._reported = _reported_logprobs(transcript).to(device)  # [tokens, TOP + 1]

        found = self._reduce(precise)
        self._top_ids, self.top_logits = found["top_ids"], found["top_logits"]  # [rows, TOP]
        self._logprobs = found["logprobs"]  # [tokens, TOP + 1], at the listed ids
        self._duel_ids = torch.stack([self._listed[:, -1], found["winner"]], dim=1)
        self._duel_logits = found["duel_logits"]
        if masks:  # the allowed tokens may all be rare ones, whose rounding the sway does not show
            self._duel_ids = torch.cat([self._duel_ids, found["allowed_ids"]], dim=1)
            self._duel_logits = torch.cat([self._duel_logits, found["allowed_logits"]], dim=1)
        errors = (self._reported - self._logprobs).nan_to_num(0.0)
        claims = Claims(
            distance=_distance(errors),
            worst_logprob=_floats(errors.abs().amax(-1)),
            chosen=self._listed[:, -1].cpu().numpy(),
            winner=found["winner"].cpu().numpy(),
            runner_up=found["runner_up"].cpu().numpy(),
            flipped=found["flipped"].cpu().numpy(),
            lead=_floats(found["lead"]),
            omitted=_floats(found["omitted"]),
            margin=_floats(found["margin"]),
            own_margin=_floats(found["own_margin"]),
        )
        penalty = sampling.repetition_penalty
        self.readings = Readings(claims, min(1.0, max(penalty, 1 / penalty) - 1))
        if masks:
            self.readings.narrow = (found["allowed_logits"][:, -1] == _BARRED_LOGIT).cpu().numpy()

    def floor(self, blocks: Iterator[Tensor]) -> Floor:
        """How far another pass over the same ids lies from the precise one."""
        top, listed, duel = [], [], []
        for rows, tokens, logits, reply in self._align(blocks):
            top.append(logits.gather(1, self._top_ids[rows]))
            logprobs = reply.gather(1, self._listed[tokens]) - reply.logsumexp(1, keepdim=True)
            listed.append(logprobs.clamp_(min=BARRED))
            duel.append(reply.gather(1, self._duel_ids[tokens]))
        at_top = torch.cat(top) - self.top_logits
        offset = at_top.mean(1, keepdim=True)[self._lead_in :]
        return Floor(
            distance=_distance(torch.cat(listed) - self._logprobs),
            sway=_floats(at_top.std(1, correction=0)),
            stray=_floats((torch.cat(duel) - self._duel_logits - offset).abs().amax(1)),
            offset=_floats(offset[:, 0].abs()),
        )

    def _align(self, blocks: Iterator[Tensor]) -> Iterator[tuple[slice, slice, Tensor, Tensor]]:
        """Each block's rows and its tokens, then its logits with and without the prompt's rows.
        Only the second are masked."""
        row = 0
        for logits in (part for block in blocks for part in _in_parts(block)):
            end = row + len(logits)
            tokens = slice(max(row - self._lead_in, 0), max(end - self._lead_in, 0))
            reply = logits[max(self._lead_in - row, 0) :]
            if masks := self._masks[tokens]:
                bars = torch.from_numpy(barred(masks, reply.shape[1])).to(reply.device)
                reply = reply.masked_fill(bars, _BARRED_LOGIT)
            yield slice(row, end), tokens, logits, reply
            row = end

    def _reduce(self, precise: Iterator[Tensor]) -> dict[str, Tensor]:
        parts: dict[str, list[Tensor]] = {}
        for _, tokens, logits, reply in self._align(precise):
            values, ids = highest(logits, TOP + 1)
            found = {"top_logits": values[:, :TOP], "top_ids": ids[:, :TOP]}
            if len(reply):
                listed = self._listed[tokens]
                at_listed = reply.gather(1, listed)
                values, ids = values[-len(reply) :], ids[-len(reply) :]
                if self._masks:
                    values, ids = highest(reply, TOP + 1)
                    found |= {"allowed_logits": values[:, :TOP], "allowed_ids": ids[:, :TOP]}
                is_listed = (ids[:, :, None] == listed[:, None, :TOP]).any(2)
                best_omitted = values.masked_fill(is_listed, -math.inf).amax(1)
                found["omitted"] = best_omitted - at_listed[:, :TOP].amin(1)
                normaliser = reply.logsumexp(1, keepdim=True)
                found["logprobs"] = (at_listed - normaliser).clamp_(min=BARRED)
                reported = self._reported[tokens] + normaliser
                reported.masked_fill_(at_listed == _BARRED_LOGIT, _BARRED_LOGIT)
                seen = self.ids[: self._start + tokens.stop - 1]
                prompt_length = len(self._transcript.prompt_ids)
                found |= replay(self._sampling, seen, prompt_length, reply, listed, reported)
            for name, tensor in found.items():
                parts.setdefault(name, []).append(tensor)
        return {name: torch.cat(tensors) for name, tensors in parts.items()}


def _in_parts(logits: Tensor) -> tuple[Tensor, ...]:
    return logits.split(max(1, _CPU_LOGITS // logits.shape[1])) if logits.is_cpu else (logits,)


def _reported_logprobs(transcript: Transcript) -> Tensor:
    """[tokens, TOP + 1]. The chosen token's is NaN where a recording does not state it."""
    chosen = transcript.token_logprobs or [
        logprobs[ids.index(token)] if token in ids else math.nan
        for token, ids, logprobs in zip(
            transcript.token_ids, transcript.top_ids, transcript.top_logprobs, strict=True
        )
    ]
    rows = [[*top, own] for top, own in zip(transcript.top_logprobs, chosen, strict=True)]
    return torch.tensor(rows, dtype=torch.float64).clamp_(-_LOGPROB_BOUND, _LOGPROB_BOUND).float()


def _distance(errors: Tensor) -> Distance:
    """From the errors [tokens, TOP + 1] at the listed ids."""
    return Distance(
        shape=_floats(errors[:, :TOP].std(1, correction=0)),
        level=_floats(errors.square().mean(1).sqrt()),
    )


def _floats(tensor: Tensor) -> Floats:
    return tensor.cpu().double().numpy()
