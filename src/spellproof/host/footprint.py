"""What a model takes, in memory and in arithmetic, from its shapes alone."""

from dataclasses import dataclass
from typing import Any, Self

from torch import nn

_FLOAT32 = 4

# The float32 copies of a token's hidden state, and of its widest product, that a layer holds at
# once. Counted in the Llama layer, with some to spare.
_HIDDEN_COPIES = 8
_PRODUCT_COPIES = 3


@dataclass(frozen=True)
class Footprint:
    weights: int  # bytes, like the next three
    cast: int  # the largest layer's float32 copy
    activations: int  # for each token of an exact pass
    cache: int  # for each token of a decode
    active_weights: int  # how many multiply each token
    attention_width: int  # summed over the layers

    @classmethod
    def of(cls, model: Any) -> Self:
        """`model` may be on the meta device."""
        config, blocks = model.config.get_text_config(), layers_of(model)
        hidden = config.hidden_size
        chosen = getattr(config, "num_experts_per_tok", None) or 1
        active, widest = 0, 0
        for module in blocks.modules():
            for weight in module.parameters(recurse=False):
                used = chosen if holds_experts(module) else 1
                each = weight[0].numel() if holds_experts(module) else weight.numel()
                active += used * each
                widest = max(widest, used * (each // hidden + hidden * (used > 1)))
        heads = getattr(config, "num_attention_heads", 0)
        head_width = getattr(config, "head_dim", None) or hidden // max(heads, 1)
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        return cls(
            weights=sum(weight.nbytes for weight in model.parameters()),
            cast=_FLOAT32 * max(map(_count, (*blocks, model.get_input_embeddings()))),
            activations=_FLOAT32 * (_HIDDEN_COPIES * hidden + _PRODUCT_COPIES * widest),
            cache=2 * len(blocks) * kv_heads * head_width * model.dtype.itemsize,
            active_weights=active,
            attention_width=len(blocks) * heads * head_width,
        )

    def working(self, tokens: int) -> int:
        """Bytes beside the weights, to audit a transcript of this length."""
        return self.cast + tokens * max(self.activations, self.cache)

    def products(self, tokens: int) -> int:
        """Multiplications in one pass, if every layer attends to the whole context."""
        return tokens * (self.active_weights + tokens * self.attention_width)


def layers_of(model: Any) -> nn.ModuleList:
    """The stack of decoder layers, which is the list that holds the most weights."""
    stacks = [each for each in model.get_decoder().modules() if isinstance(each, nn.ModuleList)]
    return max(stacks, key=_count)


def holds_experts(module: nn.Module) -> bool:
    """transformers stacks a layer's experts in weights of [experts, rows, columns]."""
    own = module.parameters(recurse=False)
    return "Expert" in type(module).__name__ and any(weight.dim() == 3 for weight in own)


def _count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())
