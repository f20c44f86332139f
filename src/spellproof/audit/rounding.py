"""The rounding that a release declares, of activations and the KV cache, for its noise floor."""

import contextlib
from collections.abc import Iterator
from enum import StrEnum
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from spellproof.audit.products import Cast
from spellproof.audit.quantise import to_fp8
from spellproof.host.footprint import holds_experts
from spellproof.protocol.release import Activations

_FP8 = torch.float8_e4m3fn
_FP8_LARGEST = torch.finfo(_FP8).max

# Enough to move a value of a quarter of the range by most of a step.
_STEP_SPREAD = 1.03

# The matrix products of a layer's experts. Each takes its inputs first.
_PRODUCTS = frozenset({"linear", "matmul", "grouped_mm", "_grouped_mm", "grouped_mm_fallback"})


class Fp8Cache(StrEnum):
    """What vLLM's kernels make of `--kv-cache-dtype fp8`, with no scales. Both are honest."""

    TRUNCATING = "truncating"  # on a CPU: keys and values, towards zero
    NEAREST = "nearest"  # on most GPUs: keys, values and the queries too

    def round(self, queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, ...]:
        if self is Fp8Cache.NEAREST:
            return tuple(_nearest(each).to(each.dtype) for each in (queries, keys, values))
        return queries, _truncated(keys), _truncated(values)


def _nearest(values: Tensor) -> Tensor:
    return values.clamp(-_FP8_LARGEST, _FP8_LARGEST).to(_FP8)


def _truncated(values: Tensor) -> Tensor:
    nearest = _nearest(values)
    # Of either sign, the next number towards zero has the code before.
    overshot = nearest.to(values.dtype).abs() > values.abs()
    return (nearest.view(torch.uint8) - overshot.byte()).view(_FP8).to(values.dtype)


def _to_int8(inputs: Tensor) -> Tensor:
    """Engines differ a little in their step, and so round independently. So does each pass."""
    wide = inputs.float()
    step = wide.abs().amax(-1, keepdim=True).clamp_(min=1e-30) / 127
    step *= torch.empty_like(step).uniform_(1, _STEP_SPREAD)
    return ((wide / step).round_() * step).to(inputs.dtype)


# Each has a scale for every token. Engines that keep one for every 128 features round no more.
_ROUNDINGS: dict[Activations, Cast] = {"fp8": to_fp8, "int8": _to_int8}


class InputRounding:
    """Rounds what enters every linear layer and expert of the decoder's blocks."""

    def __init__(self, model: Any, activations: Activations | None) -> None:
        self._modules: list[nn.Module] = []
        if activations is None:
            return
        self._mode = _RoundedProducts(_ROUNDINGS[activations])
        stacks = (each for each in model.get_decoder().modules() if isinstance(each, nn.ModuleList))
        inside = dict.fromkeys(module for stack in stacks for module in stack.modules())
        self._modules = [m for m in inside if isinstance(m, nn.Linear) or holds_experts(m)]
        if any(map(holds_experts, self._modules)):  # by default it varies with the batch
            model.set_experts_implementation("grouped_mm")

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        inside = contextlib.ExitStack()

        def enter(*_: Any) -> None:
            inside.enter_context(self._mode)

        def leave(*_: Any) -> None:
            inside.close()

        with contextlib.ExitStack() as stack:
            for module in self._modules:
                stack.enter_context(module.register_forward_pre_hook(enter))
                stack.enter_context(module.register_forward_hook(leave, always_call=True))
            yield


class _RoundedProducts(TorchFunctionMode):
    def __init__(self, rounding: Cast) -> None:
        super().__init__()
        self._rounding = rounding

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if getattr(func, "__name__", "") in _PRODUCTS and args[0].numel():
            args = (self._rounding(args[0]), *args[1:])
        return func(*args, **kwargs or {})
