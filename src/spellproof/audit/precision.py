"""Runs a stock model in another precision than its weights are kept in, one layer at a time."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from accelerate.utils import align_module_device, has_offloaded_params
from torch import Tensor, nn

from spellproof.audit.products import Cast, Float32Products, PackedProducts, has_fast_products

# Casting costs as much as a short pass, so a model of at most this many weights (2 GiB in float32)
# keeps its cast copy. A larger one never holds more than one cast layer.
_KEEP_CAST_WEIGHTS = 2**29


class Precisions:
    def __init__(self, model: nn.Module) -> None:
        self._layers = {layer: [*layer.parameters()] for layer in _layers(model)}
        weights = list(model.parameters())
        self._offloads = any(weight.is_meta for weight in weights)
        count = sum(weight.numel() for weight in weights)
        self._small = count <= _KEEP_CAST_WEIGHTS and not self._offloads
        self._kept: dict[tuple[Tensor, torch.dtype], Tensor] = {}
        self._widened: dict[Tensor, Tensor] = {}
        self._packing = PackedProducts()
        self._dtype, self._device = weights[0].dtype, weights[0].device.type

    @property
    def kept_bytes(self) -> int:
        kept = (*self._kept.values(), *self._widened.values(), *self._packing.packed)
        return sum(weight.nbytes for weight in kept)

    @contextlib.contextmanager
    def running_in(
        self, dtype: torch.dtype, alter: Cast | None = None, *, wide_sums: bool = False
    ) -> Iterator[None]:
        """`alter` changes each matrix of the decoder's layers, to simulate a cheat. With
        `wide_sums`, only matrix products are in `dtype`, and float32 inputs stay so."""
        undo = contextlib.ExitStack()

        def cast(layer: nn.Module, *_: Any) -> None:
            if self._offloads:
                undo.enter_context(_fetched(layer))
            # Offloaded weights are new objects each time that they are fetched.
            weights = [*layer.parameters()] if self._offloads else self._layers[layer]
            undo.callback(_put_back, weights, [weight.data for weight in weights])
            for weight in weights:
                is_wide = wide_sums and weight.dim() == 1
                weight.data = self._cast(weight, torch.float32 if is_wide else dtype)
                if alter and weight.dim() > 1 and any(True for _ in layer.children()):
                    weight.data = alter(weight.data)

        def restore(*_: Any) -> None:
            undo.close()

        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            if self._device == "cpu" and not has_fast_products(dtype):
                keeps = self._small and not alter
                stack.enter_context(Float32Products(self._widen if keeps else Tensor.float))
            elif self._device == "cpu" and wide_sums and self._small:
                stack.enter_context(self._packing)
            if wide_sums:
                stack.enter_context(torch.autocast(self._device, dtype, cache_enabled=False))
            for layer in self._layers if alter or wide_sums or dtype != self._dtype else ():
                stack.enter_context(layer.register_forward_pre_hook(cast))
                stack.enter_context(layer.register_forward_hook(restore, always_call=True))
            yield

    def _cast(self, weight: nn.Parameter, dtype: torch.dtype) -> Tensor:
        stored = weight.data
        if dtype == self._dtype or not stored.is_floating_point():
            return stored
        if not self._small:
            return stored.to(dtype)
        if (weight, dtype) not in self._kept:
            self._kept[weight, dtype] = stored.to(dtype)
        return self._kept[weight, dtype]

    def _widen(self, weight: Tensor) -> Tensor:
        """The weight as it is now, rounded perhaps, in float32."""
        if not isinstance(weight, nn.Parameter) or weight.dtype == torch.float32:
            return weight.float()
        if weight.dtype == self._dtype:
            return self._cast(weight, torch.float32)
        if weight not in self._widened:
            self._widened[weight] = weight.float()
        return self._widened[weight]


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    """Each block of the decoder, whole, and each module outside them that has weights."""
    if isinstance(module, nn.ModuleList):
        yield from module
    elif any(True for _ in module.parameters(recurse=False)):
        yield module
    else:
        for child in module.children():
            yield from _layers(child)


def _put_back(weights: list[nn.Parameter], stored: list[Tensor]) -> None:
    for weight, data in zip(weights, stored, strict=True):
        weight.data = data


@contextlib.contextmanager
def _fetched(layer: nn.Module) -> Iterator[None]:
    """Brings in the weights that a device map has offloaded, and keeps its hooks off them."""
    with contextlib.ExitStack() as stack:
        for module in filter(has_offloaded_params, layer.modules()):
            stack.enter_context(align_module_device(module))
            hook: Any = module._hf_hook
            hook.offload = False
            stack.callback(setattr, hook, "offload", True)
        yield
