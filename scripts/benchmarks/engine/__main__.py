"""scripts/bench engine"""

import asyncio
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated

import torch
import typer
import uvloop
from transformers import PreTrainedModel

from scripts.benchmarks import _vllm
from scripts.benchmarks._transformers import batching
from scripts.benchmarks._workload import (
    NEW_TOKENS,
    STREAMS,
    TEMPERATURE,
    ModelOption,
    Workload,
    free_memory,
)
from spellproof.host.settings import DEFAULT_MODEL
from spellproof.miner.torch_engine import load_for_serving
from spellproof.protocol.evidence import TOP
from spellproof.protocol.job import Job

# By engine and number of streams: the tokens a second in each round. The first round warms up.
Rates = defaultdict[tuple[str, int], list[float]]

OURS = "spellproof"


async def _stream(workload: Workload, url: str | None, rounds: list[list[Job]]) -> Rates:
    """The engines take turns, so that they meet one machine."""
    rates: Rates = defaultdict(list)
    engines = {OURS: workload.engine(max(map(len, rounds)))}
    engines |= {"vLLM": workload.vllm(url)} if url else {}
    for jobs in rounds:
        for name, engine in engines.items():
            rates[name, len(jobs)].append((await workload.run(engine, jobs))[1])
        await asyncio.sleep(_vllm.SETTLE_SECONDS if url else 0)
    for engine in engines.values():
        await engine.close()
    return rates


def _generate(model: PreTrainedModel, jobs: list[Job]) -> float:
    """One static batch, with the same logprobs but no seeds and no streaming."""
    began = time.perf_counter()
    prompts = torch.tensor([job.prompt_ids for job in jobs], device=model.device)
    output = model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        do_sample=True,
        temperature=TEMPERATURE,
        top_k=0,
        top_p=1.0,
        min_new_tokens=NEW_TOKENS,
        max_new_tokens=NEW_TOKENS,
        output_logits=True,
        return_dict_in_generate=True,
    )
    tokens = sum(len(logits.log_softmax(-1).topk(TOP).values.cpu()) for logits in output.logits)
    return tokens / (time.perf_counter() - began)


def _batch_continuously(model: PreTrainedModel, rounds: list[list[Job]]) -> Iterator[float]:
    with batching(model, max(map(len, rounds))) as run:
        for jobs in rounds:
            began = time.perf_counter()
            yield run([job.prompt_ids for job in jobs], NEW_TOKENS) / (time.perf_counter() - began)


def compare(
    workload: Workload, url: str | None, generate: bool, streams: list[int], rounds: int
) -> None:
    work = [workload.jobs(count) for count in streams for _ in range(1 + rounds)]
    rates = uvloop.run(_stream(workload, url, work))
    if generate:  # last, since two users of torch in one process slow each other down
        free_memory()
        stock = load_for_serving(workload.checkpoint, workload.release)
        for jobs in work:
            rates["generate", len(jobs)].append(_generate(stock, jobs))
        for jobs, rate in zip(work, _batch_continuously(stock, work), strict=True):
            rates["continuous", len(jobs)].append(rate)
    print(f"{'':<12}{'streams':>8}{'tokens/s':>10}{'range':>20}{f'{OURS} ×':>14}")
    for (name, count), (_, *each) in sorted(rates.items(), key=lambda item: item[0][1]):
        rate, spread = statistics.median(each), f"{min(each):,.1f} to {max(each):,.1f}"
        ratio = statistics.median(rates[OURS, count][1:]) / rate
        print(f"{name:<12}{count:>8}{rate:>10,.1f}{spread:>20}{ratio:>14.2f}")


def main(
    vllm: _vllm.Option = "",
    generate: Annotated[
        bool, typer.Option(help="Run transformers' `generate` and continuous batching too.")
    ] = True,
    streams: Annotated[list[int], typer.Option(min=1, help="May be repeated.")] = (1, STREAMS),
    rounds: Annotated[int, typer.Option(min=1, help="The median is reported.")] = 3,
    model: ModelOption = DEFAULT_MODEL,
) -> None:
    """Generates 96 tokens after each prompt of 48, at temperature 0.8 and with the top 20 logprobs,
    on each engine."""
    workload = Workload(model)
    print(workload.title)
    with _vllm.serving(vllm, workload) as url:
        compare(workload, url, generate, streams, rounds)


if __name__ == "__main__":
    typer.run(main)
