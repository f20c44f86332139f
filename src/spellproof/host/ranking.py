"""The highest few of a vocabulary's logits."""

import torch
from torch import Tensor

# Ids are dealt into hands of this many, and only the hands with the best cards are sorted.
_HAND = 32


def highest(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`values.topk(count)` for [rows, vocab]. A CPU finds a maximum far faster than it sorts."""
    hands = values.shape[1] // _HAND
    if not values.is_cpu or hands < 4 * count:
        return values.topk(count)
    dealt = hands * _HAND
    best = values[:, :dealt].unflatten(1, (_HAND, hands)).amax(1).topk(count, sorted=False).indices
    in_best = (best[:, :, None] + torch.arange(0, dealt, hands)).flatten(1)
    left_over = torch.arange(dealt, values.shape[1]).expand(len(values), -1)
    ids = torch.cat([in_best, left_over], 1)
    top, places = values.gather(1, ids).topk(count)
    return top, ids.gather(1, places)
