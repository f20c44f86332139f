"""From the audit's verdicts to the first difference, its likely cause, and the answer. No I/O."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import zip_longest

import numpy as np

from spellproof.audit.verdict import Check, Finding
from spellproof.miner.check.rehearsal import Result
from spellproof.miner.fitness import Fitness, Stage

# A flag that is not flagrant comes to an honest engine once in a thousand replies, and the trials
# never change. So one such flag must not bar an engine for good.
_TOLERATED_FLAGS = 1
# 4-bit weights are off by about 1 in the worst logprob of a position, and other models by over 3.
_OTHER_MODEL_ERROR = 2.5

# Values of vLLM's --kv-cache-dtype: those that any release allows, and those that one may declare.
_UNROUNDED = ("auto", "bfloat16", "float16", "float32")
_SPELLINGS: dict[str | None, tuple[str, ...]] = {"fp8": ("fp8", "fp8_e4m3")}

_RAW = "start vLLM with --logprobs-mode raw_logprobs"


def compare_tokens(ours: Mapping[str, list[int]], theirs: Mapping[str, list[int]]) -> Stage:
    """The ids of some texts, by the release's tokenizer and by the engine's."""
    for text, expected in ours.items():
        for index, (want, got) in enumerate(zip_longest(expected, theirs[text])):
            if want != got:
                detail = f"token {index} of {text!r} is {got}, and the release's is {want}"
                cause = "another tokenizer. That alone is harmless, as prompts arrive as ids"
                return Stage("tokens", False, detail, cause)
    return Stage("tokens", True, f"{len(ours)} texts tokenize as in the release")


def diagnose(
    tokens: Stage, results: Sequence[Result], cache_dtype: str | None, allowed: str | None = None
) -> Fitness:
    """`cache_dtype` is the engine's, if known, and `allowed` the one that the release declares."""
    # A drawn job's logprobs count here too. Only its draws may differ in a greedy-only engine.
    flags = [(each, found) for each in results if (found := _disqualifying(each))]
    flagrant = any(each.verdict.flagrant and each.transcript.sampling.greedy for each, _ in flags)
    if flagrant or len(flags) > _TOLERATED_FLAGS:
        flags.sort(key=lambda flag: flag[1].check is not Check.FINGERPRINT)
        cause = _cause(flags, results, tokens, cache_dtype, allowed)
        count = f"{len(flags)} of {len(results)} replies are flagged"
        logprobs = Stage("logprobs", False, f"{count}. {_describe(*flags[0])}", cause)
        summary = f"would fail: {logprobs.detail}. Likely cause: {cause}"
        return Fitness(passes=False, summary=summary, stages=(tokens, logprobs))
    warnings = [f"one reply is flagged, which may be chance. {_describe(*flag)}" for flag in flags]
    logprobs, draws = _agreement(results), _draws(results)
    summary = "would pass" if draws.agrees else "would pass, on greedy requests only"
    return Fitness(
        passes=True,
        seeded=draws.agrees,
        summary=summary,
        warnings=tuple(warnings),
        stages=(tokens, logprobs, draws),
    )


def _disqualifying(result: Result) -> Finding | None:
    greedy = result.transcript.sampling.greedy
    found = (each for each in result.verdict.findings if greedy or each.check is Check.FINGERPRINT)
    return next(found, None)


def _agreement(results: Sequence[Result]) -> Stage:
    tokens = sum(each.verdict.tokens for each in results)
    logs = sum(each.verdict.tokens * math.log(each.verdict.ratio or 1) for each in results)
    lengths = [len(each.transcript.prompt_ids) for each in results]
    detail = (
        f"{tokens} tokens after prompts of {min(lengths)} to {max(lengths)} ids lie "
        f"{math.exp(logs / max(tokens, 1)):.2f} noise floors from the reference"
    )
    return Stage("logprobs", True, detail)


def _draws(results: Sequence[Result]) -> Stage:
    drawn = [each for each in results if not each.transcript.sampling.greedy]
    for each in drawn:
        for finding in each.verdict.findings:
            if finding.check is not Check.FINGERPRINT:
                cause = (
                    "another sampler. vLLM draws by the shared rule only with its V2 runner, on a "
                    "GPU, and without speculative decoding or --use-fp64-gumbel"
                )
                return Stage("draws", False, _describe(each, finding), cause)
    tokens = sum(each.verdict.tokens for each in drawn)
    return Stage("draws", tokens > 0, f"{tokens} seeded draws follow the shared rule")


def _describe(result: Result, finding: Finding) -> str:
    sampling, length = result.transcript.sampling, len(result.transcript.prompt_ids)
    setting = "greedy" if sampling.greedy else f"temperature {sampling.temperature:g}"
    return f"With a prompt of {length} ids, {setting}: {finding.message}"


def _cause(
    flags: Sequence[tuple[Result, Finding]],
    results: Sequence[Result],
    tokens: Stage,
    cache_dtype: str | None,
    allowed: str | None,
) -> str:
    flagged = [each for each, finding in flags if finding.check is Check.FINGERPRINT]
    if any(np.max(each.transcript.top_logprobs) > 0 for each in results):
        return f"logits in place of logprobs; {_RAW}"
    if cache_dtype and cache_dtype not in (*_UNROUNDED, *_SPELLINGS.get(allowed, ())):
        kind = "an FP8" if cache_dtype.startswith("fp8") else "a quantised"
        reports = f"the server reports --kv-cache-dtype {cache_dtype}"
        return f"{kind} KV cache: {reports}; set it to {allowed or 'auto'}"
    if not flagged:
        return "another sampler: a logits processor, or a setting that the engine ignores"
    hit, tried = (Counter(map(_is_processed, group)) for group in (flagged, results))
    if hit[True] > tried[True] / 2 and hit[False] < tried[False] / 2:
        return f"processed logprobs, as jobs with a temperature or penalty differ; {_RAW}"
    if all(each.is_long for each in flagged):
        return "other RoPE scaling or another attention window, as only long prompts differ"
    if np.median([each.first_error for each in results]) > _OTHER_MODEL_ERROR:
        return "another model" + ("" if tokens.agrees else ", perhaps with another tokenizer")
    cache = "" if cache_dtype or allowed else "an FP8 KV cache, "
    return f"quantised weights (--quantization), {cache}a lower precision, or a fine-tune"


def _is_processed(result: Result) -> bool:
    sampling = result.transcript.sampling
    return not sampling.greedy or sampling.counts_output or sampling.repetition_penalty != 1
