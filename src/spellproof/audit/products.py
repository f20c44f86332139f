"""Faster ways for a CPU to take a stock model's matrix products."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

Cast = Callable[[Tensor], Tensor]

# The batch size that oneDNN is told to lay weights out for. Others run about as well.
_TYPICAL_ROWS = 256


def has_fast_products(dtype: torch.dtype) -> bool:
    return dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()


class Float32Products(TorchFunctionMode):
    """Multiplies matrices in float32 and rounds the result, as a GPU's 16-bit kernels do.

    A CPU without 16-bit instructions is several times slower at torch's own kernels, and oneDNN's
    float32 kernel is twice as fast as the default one on AMD processors.
    """

    def __init__(self, widen: Cast) -> None:
        super().__init__()
        self._widen = widen

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is linear and not kwargs:
            inputs, weight, *bias = args
            return _product(inputs, self._widen(weight), *bias)
        if func is torch.addmm and not kwargs and args[0].dim() == 1:  # GPT-2's linear layer
            bias, inputs, weight = args
            return _product(inputs, self._widen(weight).T, bias)
        return func(*args, **kwargs or {})


class PackedProducts(TorchFunctionMode):
    """Keeps a copy of each bfloat16 matrix as oneDNN reads it, which is a quarter faster."""

    def __init__(self) -> None:
        super().__init__()
        self.packed: dict[Tensor, Tensor] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is not linear or kwargs or not isinstance(args[1], nn.Parameter):
            return func(*args, **kwargs or {})
        inputs, weight, *rest = args
        if weight not in self.packed:
            rounded = weight.bfloat16()
            self.packed[weight] = torch.ops.mkldnn._reorder_linear_weight(rounded, _TYPICAL_ROWS)
        bias = next((each.bfloat16() for each in rest if each is not None), None)
        operands = inputs.bfloat16(), self.packed[weight], bias
        return torch.ops.mkldnn._linear_pointwise.default(*operands, "none", [], "")


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else inputs.dtype
    wide = (inputs.to(dtype).float(), weight, None if bias is None else bias.float())
    with torch.autocast("cpu", enabled=False):
        if torch.backends.mkldnn.is_available() and weight.is_contiguous() and inputs.numel():
            product: Tensor = torch.ops.mkldnn._linear_pointwise(*wide, "none", [], "")
        else:
            product = linear(*wide)
    return product.to(dtype)
