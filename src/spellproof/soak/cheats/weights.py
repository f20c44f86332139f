"""Cheaper models. Numbers are rounded as the cheap format would, then held in the model's type."""

from collections.abc import Callable

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from spellproof.host.footprint import layers_of
from spellproof.miner.runtime.attention import KVCache
from spellproof.miner.runtime.paged import PagedRunner
from spellproof.miner.torch_engine import TorchEngine
from spellproof.protocol.faults import SetupError

# Weights that share a scale, as in llama.cpp's formats. Larger groups would be easier to catch.
GROUP = 32

_FP8 = torch.float8_e4m3fn
_FP8_LARGEST = torch.finfo(_FP8).max
_TINY = torch.finfo(torch.float32).tiny

# Takes and gives float32 weights. [..., inputs]
Rounding = Callable[[Tensor], Tensor]


def int8(weights: Tensor) -> Tensor:
    """Symmetric, with a scale for each group."""

    def round_group(group: Tensor) -> Tensor:
        scale = (group.abs().amax(-1, keepdim=True) / 127).clamp_(min=_TINY)
        return (group / scale).round_() * scale

    return _by_group(weights, round_group)


def int4(weights: Tensor) -> Tensor:
    """Sixteen even levels from each group's least weight to its greatest."""

    def round_group(group: Tensor) -> Tensor:
        least, greatest = group.aminmax(dim=-1, keepdim=True)
        scale = ((greatest - least) / 15).clamp_(min=_TINY)
        return ((group - least) / scale).round_() * scale + least

    return _by_group(weights, round_group)


def fp8(weights: Tensor) -> Tensor:
    """E4M3, with a scale for each output."""
    scale = (weights.abs().amax(-1, keepdim=True) / _FP8_LARGEST).clamp_(min=_TINY)
    return _to_fp8(weights / scale) * scale


def quantised(model: PreTrainedModel, rounding: Rounding) -> PreTrainedModel:
    """Round the layers' matrices. Embeddings, norms and the head stay true, as they usually do."""
    for module in layers_of(model).modules():
        for weight in module.parameters(recurse=False):
            if weight.ndim > 1:
                matrix = weight.data.T if isinstance(module, Conv1D) else weight.data
                matrix.copy_(rounding(matrix.float()))
    return model


def without_a_layer(model: PreTrainedModel) -> PreTrainedModel:
    """Zero the middle layer, so that it adds nothing to the residual stream."""
    layers = layers_of(model)
    for weight in layers[len(layers) // 2].parameters():
        weight.data.zero_()
    return model


class Fp8Cache(KVCache):
    """E4M3 with a scale of one, which is what vLLM's `--kv-cache-dtype fp8` stores."""

    def write(self, layer: int, cells: Tensor, entries: Tensor) -> Tensor:
        return super().write(layer, cells, _to_fp8(entries))


def with_fp8_cache(engine: TorchEngine) -> TorchEngine:
    if not isinstance(engine.runner, PagedRunner):
        raise SetupError("this architecture keeps its own cache, which the cheat cannot round")
    engine.runner.cache = Fp8Cache(engine.runner.cache.cells)
    return engine


def _to_fp8(values: Tensor) -> Tensor:
    return values.clamp(-_FP8_LARGEST, _FP8_LARGEST).to(_FP8).to(values.dtype)


def _by_group(weights: Tensor, rounding: Rounding) -> Tensor:
    return torch.cat([rounding(group) for group in weights.split(GROUP, -1)], -1)
