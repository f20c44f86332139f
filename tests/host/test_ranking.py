import math

import pytest
import torch

from spellproof.host.ranking import highest


@pytest.mark.parametrize("width", [256, 4096, 50257])
def test_highest_is_topk_wherever_the_best_lie(width):
    values = torch.randn(5, width, generator=torch.Generator().manual_seed(width))
    values[1, -3:] += 100  # beyond the last whole hand
    values[2, :: width // 32] += 100  # all in one hand
    values[3, 25:] = -math.inf
    values[4] = values[4].round()  # ties
    top, ids = highest(values, 21)
    assert torch.equal(top, values.topk(21).values)
    assert torch.equal(top, values.gather(1, ids))
    assert all(len(set(row)) == 21 for row in ids.tolist())
