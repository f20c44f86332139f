"""Weights as cheaper formats would hold them, for calibration to see which it can tell apart."""

from functools import partial

import torch
from torch import Tensor

from spellproof.audit.products import Cast
from spellproof.protocol.release import Weights

# The weights that share one scale, as in llama.cpp's Q8_0 and Q4_0.
GROUP = 32


def to_integers(weight: Tensor, bits: int) -> Tensor:
    flat = weight.float().flatten()
    groups = torch.nn.functional.pad(flat, (0, -len(flat) % GROUP)).view(-1, GROUP)
    step = groups.abs().amax(1, keepdim=True).clamp_(min=1e-30) / (2 ** (bits - 1) - 1)
    return groups.div_(step).round_().mul_(step).flatten()[: len(flat)].view_as(weight).to(weight)


def to_fp8(weight: Tensor) -> Tensor:
    wide = weight.float()
    scale = wide.abs().amax(-1, keepdim=True).clamp_(min=1e-30)
    scale /= torch.finfo(torch.float8_e4m3fn).max
    return ((wide / scale).to(torch.float8_e4m3fn).float() * scale).to(weight)


QUANTISERS: dict[str, Cast] = {
    "int8 weights": partial(to_integers, bits=8),
    "FP8 weights": to_fp8,
    "4-bit weights": partial(to_integers, bits=4),
}


def cheaper_than(pinned: Weights | None) -> dict[str, Cast]:
    if pinned is None:
        return QUANTISERS
    bits = 4 if pinned in ("fp8", "int8") else 3
    return {f"{bits}-bit weights": partial(to_integers, bits=bits)}
