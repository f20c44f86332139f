"""A pretended GPU refuses what a real one does."""

import pytest
import torch


@pytest.mark.parametrize(
    "mistake",
    [
        lambda tensor: tensor + torch.arange(3),
        lambda tensor: torch.cat([tensor[1:].float(), torch.ones(1)]),
        lambda tensor: torch.arange(3)[tensor],
        lambda tensor: tensor.new_zeros(3).numpy(),
    ],
)
def test_a_tensor_must_be_moved_before_it_meets_the_host(mistake):
    tensor = torch.arange(3, device="cuda")
    with pytest.raises((RuntimeError, TypeError), match="device"):
        mistake(tensor)
    mistake(tensor.cpu())


def test_a_graph_replays_operations_on_new_values_and_no_python():
    numbers, graph, addends = torch.ones(2, device="cuda"), torch.cuda.CUDAGraph(), [1, 100]
    with torch.cuda.graph(graph, pool=None, capture_error_mode="thread_local"):
        result = 2 * numbers + addends.pop(0)
    numbers.fill_(5)
    graph.replay()
    assert result.tolist() == [11, 11]
