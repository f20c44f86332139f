import pytest
import torch
from torch import nn

from spellproof.miner.runtime import compiled, projection
from spellproof.miner.runtime.projection import Projection, is_worth_packing

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("released_in", [torch.bfloat16, torch.float16, torch.float32])
@torch.inference_mode()
def test_a_float32_product_loses_none_of_a_release_s_bits(released_in, rows, packed, monkeypatch):
    torch.manual_seed(0)
    parts = [nn.Linear(77, width, bias=False).to(released_in).float() for width in (31, 8)]
    inputs, calls, multiply = torch.randn(rows, 77), [], compiled.multiply
    exact = inputs.double() @ torch.cat([part.weight for part in parts]).double().T
    monkeypatch.setattr(compiled, "multiply", lambda *arrays: calls.append(multiply(*arrays)))

    product = Projection(*parts, packed=packed)(inputs)

    torch.testing.assert_close(product.double(), exact, rtol=0, atol=2e-6)
    assert bool(calls) == (packed and rows == 1 and released_in is torch.bfloat16)


def test_a_large_float32_model_is_not_held_twice(monkeypatch):
    monkeypatch.setattr(projection, "_SMALL_MODEL", 100)
    assert is_worth_packing(nn.Linear(10, 10, bias=False))
    assert not is_worth_packing(nn.Linear(10, 11, bias=False))
