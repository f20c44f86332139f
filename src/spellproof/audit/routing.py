"""Finds the choices of expert that rounding could turn, so that a pass can turn them all.

An engine may send a token to another expert where none of the floor's few passes does. That is rare
and can move the logits a long way, which no floor that is taken from a sample allows for.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# A choice is close if its lead is under this many times what rounding does to four leads in five.
# For normal errors that is five standard deviations.
_CLOSE = 4.0
_USUAL_SHARE = 0.8


class _Stage(Enum):
    NOTE = auto()
    MEASURE = auto()
    TURN = auto()


@dataclass
class _Choice:
    """One top-k of a router, for every token."""

    ranked: Tensor  # [..., k + 1]: the experts that exact arithmetic takes, and the next
    lead: Tensor  # [..., 1]: of the last that it takes, over the next
    close: Tensor | None = None


class Rerouting(TorchFunctionMode):
    """Is entered for three passes over the same ids: an exact one, in which it notes each choice, a
    rounded one, in which it measures how far their leads move, and one in which it turns them."""

    def __init__(self) -> None:
        super().__init__()
        self._choices: list[_Choice] = []
        self._stages = iter(_Stage)

    def __enter__(self) -> "Rerouting":
        self._stage, self._noted = next(self._stages), iter(self._choices)
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func not in (torch.topk, Tensor.topk):
            return result
        scores, k = args[0], result.indices.shape[-1]
        if k == scores.shape[-1]:  # every expert is taken, or this is no router
            return result
        if self._stage is _Stage.NOTE:
            ranked = scores.topk(k + 1).indices
            self._choices.append(_Choice(ranked, _lead(scores, ranked)))
            return result
        choice = next(self._noted)
        if self._stage is _Stage.MEASURE:
            moved = (_lead(scores, choice.ranked) - choice.lead).abs()
            choice.close = choice.lead < _CLOSE * moved.nanquantile(_USUAL_SHARE)
            return result
        assert choice.close is not None
        turned = torch.cat([choice.ranked[..., :-2], choice.ranked[..., -1:]], -1)
        indices = torch.where(choice.close, turned, result.indices)
        return type(result)((scores.gather(-1, indices), indices))


def _lead(scores: Tensor, ranked: Tensor) -> Tensor:
    return -scores.gather(-1, ranked[..., -2:]).float().diff()
