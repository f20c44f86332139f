"""What callers are charged and miners earn. Amounts are whole millionths of a credit."""

from collections.abc import Mapping
from decimal import Decimal
from typing import NamedTuple, TypeVar

MILLIONTHS = 10**6

_K = TypeVar("_K")


class Prices(NamedTuple):
    prompt: int  # per token, which is also credits per million tokens
    output: int
    miner_percent: int  # under 100, so that a miner loses by calling itself

    def cost(self, prompt_tokens: int, output_tokens: int) -> int:
        return prompt_tokens * self.prompt + output_tokens * self.output

    def earnings(self, prompt_tokens: int, output_tokens: int) -> int:
        return self.cost(prompt_tokens, output_tokens) * self.miner_percent // 100


class Tally(NamedTuple):
    """One miner's work in one epoch, by the validator's own counts."""

    jobs: int
    misses: int
    earned: int
    withheld: int  # of `earned`, for flagged jobs
    forfeited: int  # of `earned`, by a strike

    @property
    def paid(self) -> int:
        """A missed job has earned nothing, and also takes its share of the rest."""
        kept = self.earned - self.withheld - self.forfeited
        return kept * (self.jobs - self.misses) // self.jobs if self.jobs else 0


def weights(paid: Mapping[_K, int]) -> dict[_K, float]:
    """Each miner's share. They sum to one, or are all zero if there is nothing to pay."""
    total = sum(paid.values())
    return {miner: amount / total if total else 0.0 for miner, amount in paid.items()}


def as_credits(amount: int) -> str:
    return f"{Decimal(amount) / MILLIONTHS:.6f}"
