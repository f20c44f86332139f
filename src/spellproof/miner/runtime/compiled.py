"""CPU kernels, compiled by Numba, for the small parts of a layer.

torch would take several operations over each, and a step of a small model is mostly their
overhead. Each computes in float32 and rounds once. Arrays hold float32, or the bits of bfloat16.
"""

import contextlib
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]
_F = TypeVar("_F", bound=Callable[..., Any])

_f32, _u32, _u64 = np.float32, np.uint32, np.uint64

# A sequence's cells lie apart, so each would be a wait for memory. They are asked for this early.
_CELLS_AHEAD = 8
_LINE_BYTES = 64

# Sums may be reordered, which lets them be vectorised. NaN and infinity keep their meaning.
_OPTIONS: dict[str, Any] = {
    "fastmath": {"reassoc", "contract", "arcp", "nsz"},
    "error_model": "numpy",
    "nogil": True,
}


def _compiled(function: _F, *, parallel: bool = False) -> _F:
    kernel: Any = numba.njit(**_OPTIONS, parallel=parallel)(function)
    with contextlib.suppress(RuntimeError):  # no folder is writable, so each start compiles
        kernel.enable_caching()
    return cast(_F, kernel)


def _parallel(function: _F) -> _F:
    return _compiled(function, parallel=True)


def takes(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype in (torch.bfloat16, torch.float32)


def match_threads() -> None:
    """Have the calling thread's kernels use as many threads as its torch operations do."""
    threads = torch.get_num_threads()
    most = numba.config.NUMBA_NUM_THREADS  # type: ignore[attr-defined]
    numba.set_num_threads(min(threads, most))
    if torch.get_num_threads() != threads:  # Numba's start resets the OpenMP that the two share
        torch.set_num_threads(threads)


def array(tensor: Tensor) -> Array:
    return (tensor.view(torch.uint16) if tensor.dtype is torch.bfloat16 else tensor).numpy()


@_compiled
def _read(element: Any) -> Any:
    if isinstance(element, np.float32):
        return element
    return _u32(_u32(element) << _u32(16)).view(_f32)


@_compiled
def _like(value: Any, element: Any) -> Any:
    """The float32 `value`, rounded to the nearest number of the kind of `element`."""
    if isinstance(element, np.float32):
        return value
    bits = _f32(value).view(_u32)
    odd = (bits >> _u32(16)) & _u32(1)
    return np.uint16(_u32(bits + _u32(0x7FFF) + odd) >> _u32(16))


def _typed_prefetch(_context: Any, address: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        pointer, word = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        # For reading, into every level, as data.
        builder.call(hint, [builder.inttoptr(arguments[0], pointer), word(0), word(3), word(1)])

    return numba.void(address), emit


_prefetch: Any = intrinsic(_typed_prefetch)


@_compiled
def _exp(power: Any) -> Any:
    """Good to a part in a million. libm's would keep a loop from being vectorised."""
    halvings = min(max(power * _f32(math.log2(math.e)), _f32(-126)), _f32(126))
    whole = np.rint(halvings)
    rest = (halvings - whole) * _f32(math.log(2))
    series = _f32(1 / 720)
    for term in (1 / 120, 1 / 24, 1 / 6, 1 / 2, 1.0, 1.0):
        series = series * rest + _f32(term)
    return series * np.int32((np.int32(whole) + 127) << 23).view(_f32)


@_compiled
def add_norm(hidden: Array, change: Array, weight: Array, epsilon: float) -> None:
    """Add `change` to `hidden`, and put their RMS norm in its place. Each is [tokens, width]."""
    for token in range(len(hidden)):
        row, out, squares = hidden[token], change[token], _f32(0)
        for at in range(len(row)):
            row[at] = _like(_read(row[at]) + _read(out[at]), row[at])
            squares += _read(row[at]) * _read(row[at])
        scale = _f32(1 / math.sqrt(squares / len(row) + epsilon))
        for at in range(len(row)):
            out[at] = _like(_read(row[at]) * scale * _read(weight[at]), out[at])


@_compiled
def rotate(qkv: Array, heads: int, cos: Array, sin: Array) -> None:
    """The first `heads` of `qkv` [tokens, heads, head_dim], by angles [tokens, 1, head_dim]."""
    half = qkv.shape[2] // 2
    for token in range(len(qkv)):
        cosines, sines = cos[token, 0], sin[token, 0, half:]
        for head in range(heads):
            first, second = qkv[token, head, :half], qkv[token, head, half:]
            for at in range(half):
                x, y, c, s = (
                    _read(first[at]),
                    _read(second[at]),
                    _read(cosines[at]),
                    _read(sines[at]),
                )
                first[at], second[at] = (
                    _like(x * c - y * s, first[at]),
                    _like(y * c + x * s, first[at]),
                )


@_compiled
def gate(both: Array, out: Array) -> None:
    """SiLU of the first half of `both` [tokens, 2 * width], times the second."""
    width = out.shape[1]
    for token in range(len(out)):
        gates, ups, row = both[token, :width], both[token, width:], out[token]
        for at in range(width):
            x = _read(gates[at])
            row[at] = _like(x / (_f32(1) + _exp(-x)) * _read(ups[at]), row[at])


@_parallel
def multiply(row: Array, weight: Array, out: Array) -> None:
    """[1, inputs] by the transpose of `weight` [outputs, inputs], to [1, outputs]."""
    wide = np.empty(row.shape[1], _f32)
    for at in range(len(wide)):
        wide[at] = _read(row[0, at])
    for output in numba.prange(len(weight)):
        total = _f32(0)
        for at in range(len(wide)):
            total += wide[at] * _read(weight[output, at])
        out[0, output] = _like(total, row[0, 0])


@_parallel
def attend(
    queries: Array,  # [rows, heads, head_dim], which the answers replace
    layer: Array,  # [cells, 2 * kv_heads, head_dim]: keys, and then values
    cells: Array,  # those of each row, end to end
    ends: Array,  # [rows + 1]: where they start and end
    scale: float,
    window: int,
) -> None:
    """One token of each sequence, over keys and values that stay where they lie in the cache."""
    kv_heads = layer.shape[1] // 2
    rows, sharing = len(queries), queries.shape[1] // kv_heads
    for task in numba.prange(rows * kv_heads):
        # Neighbouring tasks go to one thread, and so get sequences of every length.
        kv_head, row = np.int64(task) // rows, np.int64(task) % rows
        heads = queries[row, kv_head * sharing : (kv_head + 1) * sharing]
        seen = cells[max(ends[row], ends[row + 1] - window) : ends[row + 1]]
        shares = _shares(heads, layer, seen, kv_head, _f32(scale))
        _mix(shares, layer, seen, kv_heads + kv_head, heads)


@_compiled
def _shares(queries: Array, layer: Array, seen: Array, key_head: Any, scale: Any) -> Array:
    """The softmax of each query's scores. [queries, seen]"""
    asking, shares = np.empty(queries.shape, _f32), np.empty((len(queries), len(seen)), _f32)
    heads, head_dim = queries.shape
    for head in range(heads):
        for at in range(head_dim):
            asking[head, at] = _read(queries[head, at]) * scale
    for place in range(len(seen)):
        _ask_for(layer, seen[min(place + _CELLS_AHEAD, len(seen) - 1)], key_head)
        cell = _u64(seen[place])  # which spares a test for a negative index
        for head in range(heads):
            score = _f32(0)
            for at in range(head_dim):
                score += asking[head, at] * _read(layer[cell, _u64(key_head), at])
            shares[head, place] = score
    for row in shares:
        best, total = row.max(), _f32(0)
        for place in range(len(row)):
            row[place] = _exp(row[place] - best)
            total += row[place]
        for place in range(len(row)):
            row[place] /= total
    return shares


@_compiled
def _ask_for(layer: Array, cell: Any, key_head: Any) -> None:
    """Prefetch a key and its value."""
    cell_bytes, head_bytes = layer.strides[0], layer.strides[1]
    key = np.int64(layer.ctypes.data) + cell * cell_bytes + key_head * head_bytes
    for line in range(0, head_bytes, _LINE_BYTES):
        _prefetch(key + line)
        _prefetch(key + line + cell_bytes // 2)


@_compiled
def _mix(shares: Array, layer: Array, seen: Array, value_head: Any, out: Array) -> None:
    mixed = np.zeros(out.shape, _f32)
    heads, head_dim = out.shape
    for place in range(len(seen)):
        cell = _u64(seen[place])
        for head in range(heads):
            share = shares[head, place]
            for at in range(head_dim):
                mixed[head, at] += share * _read(layer[cell, _u64(value_head), at])
    for head in range(heads):
        for at in range(head_dim):
            out[head, at] = _like(mixed[head, at], out[head, at])
