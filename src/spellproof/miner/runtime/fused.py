"""The Llama family's forward pass, with fused projections and few calls to torch for each layer."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from spellproof.miner.runtime.attention import Batch

# Each of these is compared with its stock forward pass in the tests.
MODEL_TYPES = frozenset({"llama", "mistral", "qwen2", "qwen3"})

# The batch size that oneDNN is told to lay weights out for. Others run about as well.
_TYPICAL_ROWS = 32


class Projection:
    """Linear layers with one input, as one matrix product."""

    def __init__(self, *parts: nn.Linear) -> None:
        weight = torch.cat([part.weight for part in parts]) if parts[1:] else parts[0].weight
        biased = parts[0].bias is not None
        self._bias = torch.cat([part.bias for part in parts]) if biased else None
        # oneDNN would otherwise lay the weights out anew on every call, which doubles a small step.
        self._packed = weight.is_cpu and weight.dtype == torch.bfloat16 and has_fast_bfloat16()
        if self._packed:
            self._weight = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
            return
        self._weight = weight
        for part, rows in zip(parts, weight.split([p.out_features for p in parts]), strict=True):
            part.weight.data = rows  # frees the unfused copy

    def __call__(self, rows: Tensor) -> Tensor:
        if not self._packed:
            return linear(rows, self._weight, self._bias)
        product: Tensor = torch.ops.mkldnn._linear_pointwise.default(
            rows, self._weight, self._bias, "none", [], ""
        )
        return product


def has_fast_bfloat16() -> bool:
    """Whether this CPU multiplies bfloat16 in hardware. Emulation is slower than float32."""
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


class Norm:
    def __init__(self, stock: Any) -> None:
        self._weight, self._epsilon = stock.weight, stock.variance_epsilon

    def __call__(self, rows: Tensor) -> Tensor:
        return torch.rms_norm(rows, self._weight.shape, self._weight, self._epsilon)


class Layer:
    def __init__(self, stock: Any, config: Any) -> None:
        attention, mlp = stock.self_attn, stock.mlp
        self._index, self._scale = attention.layer_idx, attention.scaling
        self._heads, self._head_dim = config.num_attention_heads, attention.head_dim
        self._rotated_heads = self._heads + config.num_key_value_heads
        # Qwen sets a window for each layer, Mistral one for all, and Llama ignores the setting.
        shared_window = config.sliding_window if config.model_type == "mistral" else None
        self._window = getattr(attention, "sliding_window", shared_window)
        self._before_attention = Norm(stock.input_layernorm)
        self._qkv = Projection(attention.q_proj, attention.k_proj, attention.v_proj)
        normed = hasattr(attention, "q_norm")
        self._head_norms = (Norm(attention.q_norm), Norm(attention.k_norm)) if normed else None
        self._out = Projection(attention.o_proj)
        self._before_mlp = Norm(stock.post_attention_layernorm)
        self._gate_up = Projection(mlp.gate_proj, mlp.up_proj)
        self._activate = mlp.act_fn.forward
        self._down = Projection(mlp.down_proj)

    def __call__(self, hidden: Tensor, cos: Tensor, sin: Tensor, batch: Batch) -> None:
        """Add to `hidden` [tokens, width] in place."""
        qkv = self._qkv(self._before_attention(hidden)).view(hidden.shape[0], -1, self._head_dim)
        queries, qk = qkv[:, : self._heads], qkv[:, : self._rotated_heads]
        if self._head_norms:
            for norm, part in zip(self._head_norms, (queries, qk[:, self._heads :]), strict=True):
                part.copy_(norm(part))
        torch.addcmul(qk * cos, qk.roll(self._head_dim // 2, -1), sin, out=qk)
        mixed = batch.attend(self._index, queries, qkv[:, self._heads :], self._scale, self._window)
        hidden += self._out(mixed)
        gate, up = self._gate_up(self._before_mlp(hidden)).chunk(2, -1)
        hidden += self._down(self._activate(gate).mul_(up))


class FusedDecoder:
    def __init__(self, model: Any) -> None:
        self._embed, self._rotary = model.model.embed_tokens, model.model.rotary_emb
        self._layers = [Layer(layer, model.config) for layer in model.model.layers]
        self._norm, self._head = Norm(model.model.norm), Projection(model.lm_head)

    def __call__(self, batch: Batch) -> Tensor:
        hidden = self._embed(batch.ids)
        # Each [tokens, 1, head_dim]. With this sign, rolling a head by half completes a rotation.
        cos, sin = (part.transpose(0, 1) for part in self._rotary(hidden, batch.positions[None]))
        sin[..., : sin.shape[-1] // 2].neg_()
        for layer in self._layers:
            layer(hidden, cos, sin, batch)
        return self._head(self._norm(hidden[batch.last]))
