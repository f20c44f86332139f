"""A stock model's own forward pass over a packed batch, with only its attention replaced."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from spellproof.miner.runtime.attention import Batch

# Tokens meet only in plain causal attention, with or without a window. Each of these is compared
# with its stock forward pass in the tests.
MODEL_TYPES = frozenset(
    {
        *("cohere", "gemma", "gemma3_text", "glm4", "glm4_moe", "gpt2", "gpt_neox", "granite"),
        *("mixtral", "olmo", "olmo2", "olmoe", "phi", "phi3", "qwen3_moe", "smollm3", "starcoder2"),
    }
)

_NAME = "spellproof_packed"


class PackedDecoder:
    def __init__(self, model: Any) -> None:
        AttentionInterface.register(_NAME, _attend)
        model.set_attn_implementation(_NAME)
        self._model = model

    def __call__(self, batch: Batch) -> Tensor:
        logits: Tensor = self._model(
            input_ids=batch.ids[None],
            position_ids=batch.positions[None],
            logits_to_keep=batch.last,
            use_cache=False,
            packed_batch=batch,
        ).logits
        return logits[0]


def _attend(
    module: Any,
    queries: Tensor,  # [1, heads, tokens, head_dim]
    keys: Tensor,  # [1, kv_heads, tokens, head_dim], like the values
    values: Tensor,
    _mask: None = None,
    *,
    packed_batch: Batch,
    scaling: float,
    sliding_window: int | None = None,
    **_: object,
) -> tuple[Tensor, None]:
    entries = torch.cat([keys, values], 1)[0].transpose(0, 1)
    by_token = queries[0].transpose(0, 1)
    mixed = packed_batch.attend(module.layer_idx, by_token, entries, scaling, sliding_window)
    return mixed.view(1, *by_token.shape), None
