"""The matrix products of the fused forward pass, each by the fastest kernel at hand."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from spellproof.miner.runtime import compiled
from spellproof.miner.runtime.compiled import Array, array

# The batch size that oneDNN is told to lay weights out for. Others run about as well.
_TYPICAL_ROWS = 32
# Up to this many weights, a call to oneDNN costs a good part of what reading them does.
_FEW_WEIGHTS = 2**22
# While a float32 model loads, laying it out takes as much memory again. A larger one is left alone.
_SMALL_MODEL = 2**29


class Projection:
    """Linear layers with one input, as one matrix product."""

    def __init__(self, *parts: nn.Linear, packed: bool) -> None:
        weight = torch.cat([part.weight for part in parts]) if parts[1:] else parts[0].weight
        biased = parts[0].bias is not None
        self._bias = torch.cat([part.bias for part in parts]) if biased else None
        self._packed = packed
        self._plain = _for_one_row(weight) if packed and not biased else None
        if packed:
            self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
            return
        self._weight = weight
        for part, rows in zip(parts, weight.split([p.out_features for p in parts]), strict=True):
            part.weight.data = rows  # frees the unfused copy

    def __call__(self, rows: Tensor) -> Tensor:
        if not self._packed:
            return linear(rows, self._weight, self._bias)
        if self._plain is not None and rows.shape[0] == 1:
            product = rows.new_empty(1, len(self._plain))
            compiled.multiply(array(rows), self._plain, array(product))
        else:
            operands = rows, self._weight, self._bias
            product = torch.ops.mkldnn._linear_pointwise.default(*operands, "none", [], "")
        return product


def has_fast_bfloat16() -> bool:
    """Whether this CPU multiplies bfloat16 in hardware. Emulation is slower than float32."""
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def is_worth_packing(model: nn.Module) -> bool:
    """Whether to keep its weights as oneDNN reads them. Laying them out anew on every call doubles
    a small step."""
    weights = [*model.parameters()]
    if not (weights[0].is_cpu and torch.backends.mkldnn.is_available()):
        return False
    if weights[0].dtype == torch.float32:
        return sum(weight.numel() for weight in weights) <= _SMALL_MODEL
    return weights[0].dtype == torch.bfloat16 and has_fast_bfloat16()


def _for_one_row(weight: Tensor) -> Array | None:
    """A plain bfloat16 copy, if it is exact and makes a step of one token faster. Such a step
    mostly waits for memory, so beside float32 it always does."""
    if weight.dtype == torch.bfloat16 and weight.numel() > _FEW_WEIGHTS:
        return None
    narrow = weight.detach().bfloat16().contiguous()
    return array(narrow) if torch.equal(narrow.to(weight.dtype), weight) else None
