"""A GPU in name only, so that the branches that a GPU takes run on any machine.

Its tensors lie in host memory and are computed on by the CPU's kernels. But they say that they are
on `cuda:0`, and what CUDA would refuse is refused. It shows nothing of a GPU's rounding or speed.
"""

import contextlib
import threading
from functools import partial
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

GPU = torch.device("cuda", 0)
_BYTES = 2**31

_SAID = {Tensor.device.__get__: GPU, Tensor.is_cuda.__get__: True, Tensor.is_cpu.__get__: False}
_MAY_MIX = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "__getitem__", "__setitem__"}
_WAITS = {"item", "tolist", "nonzero", "unique", "__bool__", "__int__", "__float__", "__index__"}

_capture = threading.local()


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _on_gpu(tensor):
    return not tensor.is_mkldnn and getattr(tensor.untyped_storage(), "on_gpu", False)


def _is_gpu(device):
    return device is not None and torch.device(device).type == "cuda"


def _wait():
    if hasattr(_capture, "calls"):
        raise RuntimeError("operation not permitted when stream is capturing")


def _moved(tensor, to_gpu):
    if _on_gpu(tensor) != to_gpu:
        _wait()
        tensor = tensor.clone()
        tensor.untyped_storage().on_gpu = to_gpu
    return tensor


class _Placing(TorchFunctionMode):
    """Marks the storage of each tensor that would lie on the GPU, which its views then share."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        inputs = _tensors((args, kwargs))
        to_gpu = any(map(_on_gpu, inputs))
        if to_gpu and func in _SAID:
            return _SAID[func]
        if name in ("cpu", "cuda"):
            return _moved(args[0], name == "cuda")
        if name == "to":
            place = {key: value for key, value in kwargs.items() if key != "copy"}
            device, dtype, *_ = torch._C._nn._parse_to(*args[1:], **place)
            if device is not None and device.type != "meta":
                to_gpu = _is_gpu(device) or any(map(_on_gpu, inputs[1:]))
                args = _moved(args[0], to_gpu), dtype or args[0].dtype
                kwargs = {"copy": kwargs.get("copy", False)}
        elif (device := kwargs.get("device")) is not None:
            if to_gpu := _is_gpu(device):
                kwargs["device"] = "cpu"
                if name in ("tensor", "as_tensor"):
                    return _moved(func(*args, **kwargs), to_gpu)
        elif to_gpu:
            self._check(name, inputs)
        result = func(*args, **kwargs)
        if to_gpu and name not in ("copy_", "__get__"):
            for tensor in _tensors(result):
                tensor.untyped_storage().on_gpu = True
        if hasattr(_capture, "calls"):
            _capture.calls.append((partial(func, *args, **kwargs), result))
        return result

    def _check(self, name, inputs):
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if name in _WAITS:
            _wait()
        on_host = [tensor for tensor in inputs if tensor.dim() and not _on_gpu(tensor)]
        indexes_host = name == "__getitem__" and not _on_gpu(inputs[0])
        if indexes_host or (on_host and name not in _MAY_MIX):
            raise RuntimeError(f"{name} expected all tensors to be on the same device")


class _Graph:
    """Keeps each call and its operands, and none of the Python between them."""

    def replay(self):
        for call, recorded in self.calls:
            for old, new in zip(_tensors(recorded), _tensors(call()), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


@contextlib.contextmanager
def _capturing(graph, pool, capture_error_mode):
    graph.calls = _capture.calls = []
    try:
        yield
    finally:
        del _capture.calls


@contextlib.contextmanager
def pretending(patch):
    """`patch` is a `pytest.MonkeyPatch`. Threads that start within the block pretend too."""
    run, autocast, casts = threading.Thread.run, torch.autocast.__init__, torch.is_autocast_enabled
    answers = {
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "mem_get_info": (_BYTES, _BYTES),
        "get_device_name": "a pretended GPU",
        "get_device_capability": (9, 0),
        "get_device_properties": SimpleNamespace(memory_clock_rate=2.6e6, memory_bus_width=5120),
        "graph_pool_handle": None,
    }
    for name, answer in answers.items():
        patch.setattr(torch.cuda, name, lambda *_, answer=answer, **__: answer)
    patch.setattr(torch.cuda, "CUDAGraph", _Graph)
    patch.setattr(torch.cuda, "graph", _capturing)
    patch.setattr(torch, "is_autocast_enabled", lambda *_: casts("cpu"))
    patch.setattr(
        torch.autocast,
        "__init__",
        lambda self, device_type, *rest, **named: autocast(self, "cpu", *rest, **named),
    )

    def run_pretending(thread):
        with _Placing():
            run(thread)

    patch.setattr(threading.Thread, "run", run_pretending)
    with _Placing():
        yield
