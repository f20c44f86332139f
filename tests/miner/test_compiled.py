"""Each compiled kernel against torch's own operations in float64."""

import math

import numpy as np
import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention, silu

from spellproof.miner.runtime import compiled
from spellproof.miner.runtime.compiled import array

pytestmark = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])


@pytest.fixture
def normal(dtype):
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator).to(dtype)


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
