"""The Llama family's forward pass, with fused projections and few calls to torch for each layer."""

from typing import Any

import torch
from torch import Tensor

from spellproof.miner.runtime import compiled
from spellproof.miner.runtime.attention import Batch
from spellproof.miner.runtime.compiled import array
from spellproof.miner.runtime.projection import Projection, is_worth_packing
from spellproof.protocol.faults import SetupError

# Each of these is compared with its stock forward pass in the tests.
MODEL_TYPES = frozenset({"llama", "mistral", "qwen2", "qwen3"})


class Norm:
    def __init__(self, stock: Any) -> None:
        self._weight, self._epsilon = stock.weight, stock.variance_epsilon
        self._array = compiled.array(self._weight) if compiled.takes(self._weight) else None

    def __call__(self, rows: Tensor) -> Tensor:
        return torch.rms_norm(rows, self._weight.shape, self._weight, self._epsilon)

    def after_adding(self, hidden: Tensor, change: Tensor) -> Tensor:
        """Adds to `hidden` in place, and may overwrite `change`."""
        if self._array is None:
            return self(hidden.add_(change))
        compiled.add_norm(array(hidden), array(change), self._array, self._epsilon)
        return change


class Layer:
    def __init__(self, stock: Any, config: Any, *, packed: bool) -> None:
        attention, mlp = stock.self_attn, stock.mlp
        self._index, self._scale = attention.layer_idx, attention.scaling
        self._heads, self._head_dim = config.num_attention_heads, attention.head_dim
        self._rotated_heads = self._heads + config.num_key_value_heads
        # Qwen sets a window for each layer, Mistral one for all, and Llama ignores the setting.
        shared_window = config.sliding_window if config.model_type == "mistral" else None
        self._window = getattr(attention, "sliding_window", shared_window)
        self._before_attention = Norm(stock.input_layernorm)
        self._qkv = Projection(attention.q_proj, attention.k_proj, attention.v_proj, packed=packed)
        normed = hasattr(attention, "q_norm")
        self._head_norms = (Norm(attention.q_norm), Norm(attention.k_norm)) if normed else None
        self._out = Projection(attention.o_proj, packed=packed)
        self._before_mlp = Norm(stock.post_attention_layernorm)
        self._gate_up = Projection(mlp.gate_proj, mlp.up_proj, packed=packed)
        self._activate, self._is_silu = mlp.act_fn.forward, config.hidden_act == "silu"
        self._compiled = compiled.takes(stock.input_layernorm.weight)
        self._down = Projection(mlp.down_proj, packed=packed)

    def __call__(
        self, hidden: Tensor, change: Tensor, cos: Tensor, sin: Tensor, batch: Batch
    ) -> Tensor:
        """`hidden` [tokens, width] takes the last layer's change, and this layer's is returned."""
        normed = self._before_attention.after_adding(hidden, change)
        qkv = self._qkv(normed).view(hidden.shape[0], -1, self._head_dim)
        queries, entries = qkv.tensor_split([self._heads], 1)
        if self._head_norms:
            keys = qkv[:, self._heads : self._rotated_heads]
            for norm, part in zip(self._head_norms, (queries, keys), strict=True):
                part.copy_(norm(part))
        self._rotate(qkv, cos, sin)
        mixed = batch.attend(self._index, queries, entries, self._scale, self._window)
        normed = self._before_mlp.after_adding(hidden, self._out(mixed))
        return self._down(self._gate(self._gate_up(normed)))

    def _rotate(self, qkv: Tensor, cos: Tensor, sin: Tensor) -> None:
        if self._compiled:
            compiled.rotate(array(qkv), self._rotated_heads, array(cos), array(sin))
        else:
            qk = qkv[:, : self._rotated_heads]
            torch.addcmul(qk * cos, qk.roll(self._head_dim // 2, -1), sin, out=qk)

    def _gate(self, both: Tensor) -> Tensor:
        if self._compiled and self._is_silu:
            gated = both.new_empty(both.shape[0], both.shape[1] // 2)
            compiled.gate(array(both), array(gated))
        else:
            gate, up = both.chunk(2, -1)
            gated = self._activate(gate).mul_(up)
        return gated


class FusedDecoder:
    def __init__(self, model: Any) -> None:
        self._embed, self._rotary = model.model.embed_tokens, model.model.rotary_emb
        if 2 * len(self._rotary.inv_freq) != model.model.layers[0].self_attn.head_dim:
            raise SetupError(f"a {model.config.model_type} model must rotate whole heads")
        packed = is_worth_packing(model)
        self._layers = [Layer(layer, model.config, packed=packed) for layer in model.model.layers]
        self._norm, self._head = Norm(model.model.norm), Projection(model.lm_head, packed=packed)

    def __call__(self, batch: Batch) -> Tensor:
        change = self._embed(batch.ids)
        hidden = torch.zeros_like(change)
        # Each [tokens, 1, head_dim]. With this sign, rolling a head by half completes a rotation.
        cos, sin = (
            part[0, :, None].contiguous() for part in self._rotary(hidden, batch.positions[None])
        )
        sin[..., : sin.shape[-1] // 2].neg_()
        for layer in self._layers:
            change = layer(hidden, change, cos, sin, batch)
        return self._head(self._norm.after_adding(hidden[batch.last], change[batch.last]))
