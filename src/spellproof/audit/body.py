"""A stock model's pass, parted at its head, so that logits come a block at a time."""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from spellproof.host.footprint import layers_of
from spellproof.host.ranking import highest

# So many of the highest logits are worked out again in float32: the top 20 and their rivals.
_REFINED = 28


class Body:
    """Making one runs all that comes before the head, within `running`."""

    def __init__(
        self, model: Any, ids: Tensor, running: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._model, self._running, self._first_id = model, running, ids[:1, :1]

        def keep_output(_module: nn.Module, _inputs: Any, output: Any) -> None:
            self._output = output

        def stop(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            self.hidden = inputs[0]  # [batch, ids, width]
            raise _AtHead

        self._output = None
        with (
            running(),
            model.base_model.register_forward_hook(keep_output),
            model.get_output_embeddings().register_forward_pre_hook(stop),
            contextlib.suppress(_AtHead),
        ):
            model(ids, use_cache=False)

    def logits(self, hidden: Tensor, block: int) -> Iterator[Tensor]:
        """[block, vocab] float32 at a time, for some rows of `self.hidden`."""
        return map(self._through_head, hidden.split(block))

    def _through_head(self, hidden: Tensor) -> Tensor:
        """The model is called again, so that whatever it does after its head, such as capping
        logits, is still its own code."""
        # A slice keeps the whole's strides, for which torch would copy the head's weights.
        fed = hidden[None].clone(memory_format=torch.contiguous_format)
        with (
            self._running(),
            self._skipped(),
            self._model.get_output_embeddings().register_forward_pre_hook(lambda *_: fed),
        ):
            logits: Tensor = self._model(self._first_id, use_cache=False).logits
        return logits[0].float()

    @contextlib.contextmanager
    def _skipped(self) -> Iterator[None]:
        """The layers answer as they did before. A model that goes round its `base_model` runs them
        on one id."""
        base = self._model.base_model
        own = vars(base).get("forward")  # a device map sets one
        if self._output is not None:
            base.forward = lambda *_, **__: self._output
        try:
            yield
        finally:
            vars(base).pop("forward", None)
            if own:
                base.forward = own


class _AtHead(Exception):
    pass


@contextlib.contextmanager
def widened(model: Any) -> Iterator[None]:
    """The residual stream starts in float32, and the highest logits end in it."""

    def refine(head: Any, inputs: tuple[Tensor, ...], rounded: Tensor) -> Tensor:
        logits = rounded[0].float()
        _, ids = highest(logits, _REFINED)
        with torch.autocast(logits.device.type, enabled=False):
            exact = (inputs[0][0, :, None].float() @ head.weight[ids].float().mT)[:, 0]
        return logits.scatter_(1, ids, exact if head.bias is None else exact + head.bias[ids])[None]

    with (
        model.get_input_embeddings().register_forward_hook(lambda *call: call[-1].float()),
        model.get_output_embeddings().register_forward_hook(refine, prepend=True),
    ):
        yield


@contextlib.contextmanager
def layer_norms(model: Any) -> Iterator[list[Tensor]]:
    """Gathers the length of each layer's output. Each is [batch, ids]."""
    norms: list[Tensor] = []

    def note(_module: nn.Module, _inputs: Any, output: Any) -> None:
        hidden = output if isinstance(output, Tensor) else output[0]
        norms.append(torch.linalg.vector_norm(hidden.float(), dim=-1).to(model.device))

    with contextlib.ExitStack() as stack:
        for layer in layers_of(model):
            stack.enter_context(layer.register_forward_hook(note))
        yield norms
