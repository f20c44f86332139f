"""transformers' own continuous batching as a peer. It is asked for no logprobs or streaming."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedModel

from scripts.benchmarks._workload import TEMPERATURE

# From prompts and the number of tokens to add to each, to the number that it made in all.
Batcher = Callable[[list[list[int]], int], int]


@contextmanager
def batching(model: PreTrainedModel, slots: int) -> Iterator[Batcher]:
    sampling = {"do_sample": True, "temperature": TEMPERATURE, "top_k": 0, "top_p": 1.0}
    endless = GenerationConfig(eos_token_id=-1, **sampling)
    small = ContinuousBatchingConfig(num_blocks=2 * slots, max_batch_tokens=2048)
    with model.continuous_batching_context_manager(
        endless, continuous_batching_config=small
    ) as peer:

        def run(prompts: list[list[int]], new_tokens: int) -> int:
            peer.add_requests(prompts, max_new_tokens=new_tokens)
            tokens = 0
            for _ in prompts:
                result = peer.get_result(timeout=600)
                if result is None or result.error:
                    raise RuntimeError(f"continuous batching failed: {result and result.error}")
                tokens += len(result.generated_tokens)
            return tokens

        # Without flash attention it uses no CUDA graphs.
        print(f"Continuous batching with {model.config._attn_implementation}", file=sys.stderr)
        yield run
