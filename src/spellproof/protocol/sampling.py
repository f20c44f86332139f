"""Sampling settings, under OpenAI's and vLLM's names. The rule that applies them is in `draw`."""

from collections.abc import Callable
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

TokenId = Annotated[int, Meta(ge=0, lt=2**32)]

# vLLM reads this seed as "none", and raises any lower positive temperature to this one.
UNSEEDED = -1
LOWEST_TEMPERATURE = 0.01


class Sampling(Struct, frozen=True, kw_only=True, omit_defaults=True):
    max_tokens: Annotated[int, Meta(ge=1, lt=2**32)]
    temperature: Annotated[float, Meta(ge=0, le=2)] = 1.0
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] = UNSEEDED
    top_k: Annotated[int, Meta(ge=-1, lt=2**32)] = 0  # 0 and -1 keep every token
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    presence_penalty: Annotated[float, Meta(ge=-2, le=2)] = 0.0
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2)] = 0.0
    # Beyond these bounds a penalised logit, divided by the temperature, could overflow.
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    logit_bias: dict[TokenId, Annotated[float, Meta(ge=-100, le=100)]] = {}
    stop_token_ids: tuple[TokenId, ...] = ()
    grammar: str = ""  # in llguidance's Lark: see `grammar`

    @property
    def greedy(self) -> bool:
        return self.temperature == 0

    @property
    def truncates(self) -> bool:
        """Whether min-p, top-k or top-p can change a draw."""
        return not self.greedy and (self.min_p > 0 or self.top_k > 0 or self.top_p < 1)

    @property
    def counts_output(self) -> bool:
        """Whether a draw depends on where the prompt ended, which vLLM forgets on resuming."""
        return bool(self.presence_penalty or self.frequency_penalty or self.grammar)


def normalise(
    sampling: Sampling, *, choice: int, vocab_size: int, fresh_seed: Callable[[], int]
) -> Sampling:
    """The settings for one choice, in the one form that every honest engine reads alike."""
    seed = sampling.seed
    if seed != UNSEEDED:
        seed = (seed + choice + 2**63) % 2**64 - 2**63
    while seed == UNSEEDED:
        seed = fresh_seed()
    if sampling.greedy:
        return replace(sampling, seed=seed, top_k=0, top_p=1.0, min_p=0.0)
    return replace(
        sampling,
        seed=seed,
        temperature=max(sampling.temperature, LOWEST_TEMPERATURE),
        top_k=sampling.top_k if 0 < sampling.top_k < vocab_size else 0,
    )
