"""Each compiled kernel against torch's own operations in float64."""

import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention, silu

from spellproof.miner.runtime import compiled
from spellproof.miner.runtime.compiled import array
from spellproof.protocol.faults import SetupError
from tests.miner.tiny import engine_for, tiny_model


@pytest.fixture(autouse=True, scope="module")
def two_threads():
    """The kernels share their rows out, which one thread would not test."""
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    compiled.match_threads()
    yield
    torch.set_num_threads(threads)
    compiled.match_threads()


@pytest.fixture(params=[torch.bfloat16, torch.float32])
def normal(request):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(request.param)


def assert_rounded_once(actual, exact):
    half_a_step = max(torch.finfo(actual.dtype).eps / 2, 1e-5)
    torch.testing.assert_close(actual.double(), exact, rtol=1.01 * half_a_step, atol=1e-5)


def test_a_sum_is_rounded_as_torch_rounds_it_and_then_normed(normal):
    hidden, change, weight = normal(3, 1001), normal(3, 1001), normal(1001)
    total = hidden + change
    compiled.add_norm(array(hidden), array(change), array(weight), 1e-5)
    assert torch.equal(hidden, total)
    assert_rounded_once(change, torch.rms_norm(total.double(), [1001], weight.double(), 1e-5))


def test_the_gate_holds_at_extremes_and_keeps_what_is_not_a_number(normal):
    both, gated = 30 * normal(2, 200), normal(2, 100)
    both[0, :4] = torch.tensor([-1e4, 1e4, 0, math.nan])
    compiled.gate(array(both), array(gated))
    assert gated.isnan().nonzero().tolist() == [[0, 3]]
    exact = silu(both[:, :100].double()) * both[:, 100:]
    assert_rounded_once(gated.nan_to_num(), exact.nan_to_num())


@pytest.mark.parametrize("window", [5, 1000])
def test_attention_reads_each_sequence_s_own_cells_within_its_window(normal, window):
    layer, queries = 3 * normal(60, 4, 24), normal(3, 6, 24)
    cells, ends = np.random.default_rng(0).permutation(60)[:50], np.array([0, 1, 38, 50])
    layer[np.setdiff1d(np.arange(60), cells)] = math.nan
    mixed = queries.clone()
    compiled.attend(array(mixed), array(layer), cells, ends, 0.2, window)
    for row, own in enumerate(np.split(cells, ends[1:-1])):
        keys, values = layer[own[-window:]].double().transpose(0, 1).chunk(2)
        asking = queries[row, :, None].double()
        exact = scaled_dot_product_attention(asking, keys, values, scale=0.2, enable_gqa=True)
        assert_rounded_once(mixed[row], exact[:, 0])


def test_one_row_is_multiplied_as_a_linear_layer_would(normal):
    row, weight, product = normal(1, 77), normal(31, 77), normal(1, 31)
    compiled.multiply(array(row), array(weight), array(product))
    assert_rounded_once(product, row.double() @ weight.double().T)


def test_the_kernels_keep_to_the_threads_that_torch_was_given():
    program = (
        "import numba, torch; from spellproof.miner.runtime import compiled;"
        "torch.set_num_threads(1); compiled.match_threads();"
        "print(torch.get_num_threads(), numba.get_num_threads())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "1 1\n"


def test_a_model_whose_angles_would_not_cover_a_head_is_refused():
    rope = {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4, "partial_rotary_factor": 0.5}
    with pytest.raises(SetupError, match="must rotate whole heads"):
        engine_for(tiny_model(rope_parameters=rope))
