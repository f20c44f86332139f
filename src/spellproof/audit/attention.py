"""A stock model's own attention, fed FP8 inputs, or fed a block of queries at a time."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from spellproof.audit.rounding import Fp8Cache

# Up to this many ids, a pass may hold a whole attention matrix: 64 MiB for each head.
WHOLE_MATRIX_IDS = 4096
# Beyond that it holds this many scores, 128 MiB, or else the rows of this many queries.
_BLOCK_SCORES = 2**25
_FEWEST_QUERIES = 32


def is_replaceable(model: Any) -> bool:
    """Some older architectures compute their attention inline."""
    return bool(model.get_decoder()._can_set_attn_implementation())


@contextlib.contextmanager
def attending(model: Any, *, fp8: Fp8Cache | None, in_blocks: bool = False) -> Iterator[None]:
    """`in_blocks` is for one unpadded sequence with no cache."""
    if not ((fp8 or in_blocks) and is_replaceable(model)):
        yield
        return
    config = model.config.get_text_config()
    stock = config._attn_implementation
    config._attn_implementation = _registered(stock, fp8, in_blocks)
    try:
        yield
    finally:
        config._attn_implementation = stock


@cache
def _registered(stock: str, fp8: Fp8Cache | None, in_blocks: bool) -> str:
    name = f"spellproof_{stock}_{fp8}_{in_blocks}"
    mask = AttentionMaskInterface()[stock]
    AttentionMaskInterface.register(name, partial(_put_off, stock, mask) if in_blocks else mask)
    AttentionInterface.register(name, partial(_attend, stock, fp8))
    return name


@dataclass(frozen=True)
class _LateMask:
    """A mask that is made one block at a time."""

    make: Callable[..., Tensor]
    window: int | None

    def block(self, start: int, end: int, device: torch.device) -> tuple[slice, Tensor]:
        """The keys that the queries from `start` to `end` can see, and the mask over those."""
        first = max(0, start - self.window) if self.window else 0
        extent = {"q_offset": start, "q_length": end - start, "kv_length": end - first}
        mask = self.make(**extent, kv_offset=first, allow_is_causal_skip=False, device=device)
        return slice(first, end), mask


def _put_off(stock: str, make: Callable[..., Tensor], **asked: Any) -> _LateMask | None:
    window = asked.get("local_size")
    is_plain = asked.get("allow_is_causal_skip") and not (window and window <= asked["kv_length"])
    # A CPU's fused kernel holds no matrix. A GPU's does, for float32 with shared key heads.
    if stock == "sdpa" and is_plain and torch.device(asked["device"]).type == "cpu":
        return None
    return _LateMask(partial(make, **asked), window)


def _attend(
    stock: str,
    fp8: Fp8Cache | None,
    module: Any,
    queries: Tensor,  # [batch, heads, tokens, head_dim]
    keys: Tensor,  # [batch, kv_heads, context, head_dim], like the values
    values: Tensor,
    attention_mask: _LateMask | Tensor | None,
    **options: Any,
) -> Any:
    if stock == "eager":  # each architecture has its own
        attend = sys.modules[type(module).__module__].eager_attention_forward
    else:
        attend = AttentionInterface()[stock]
    if fp8:
        queries, keys, values = fp8.round(queries, keys, values)
    if not isinstance(attention_mask, _LateMask):
        return attend(module, queries, keys, values, attention_mask, **options)
    batch, heads, tokens, _ = queries.shape
    size = max(_FEWEST_QUERIES, _BLOCK_SCORES // (heads * tokens))
    mixed = values.new_empty(batch, tokens, heads, values.shape[-1])
    for start in range(0, tokens, size):
        asking = slice(start, min(start + size, tokens))
        seen, mask = attention_mask.block(asking.start, asking.stop, queries.device)
        block = queries[:, :, asking], keys[:, :, seen], values[:, :, seen]
        mixed[:, asking] = attend(module, *block, mask, **options)[0]
    return mixed, None
