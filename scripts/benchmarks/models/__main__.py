"""Calibrates a release of each kind, and audits honest and cheating miners under it."""

import gc
import resource
import tempfile
import time
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from scripts.benchmarks.models.checkpoints import save_quantised
from scripts.benchmarks.models.miners import Record, by_compressed_tensors, probes, served
from scripts.benchmarks.models.tail import describe_tail
from spellproof.audit.auditor import Auditor
from spellproof.audit.examination import Examination
from spellproof.audit.transcript_file import read_transcripts
from spellproof.host.checkpoint import Checkpoint
from spellproof.host.settings import DEFAULT_MODEL
from spellproof.miner.settings import MinerSettings
from spellproof.soak.cheats import CHEATS, Rig
from spellproof.validator.commands.release import describe_calibration, make_calibration

RECORDINGS = Path("tests/data/transcripts")
REPLY_TOKENS = 32
CHEATING_REPLIES = 6


class Kind(StrEnum):
    PLAIN = "plain"
    FP8_KV = "fp8-kv"
    FP8 = "fp8"
    FP8_WEIGHTS = "fp8-weights"


def main(
    kind: Annotated[Kind, typer.Argument(help="What the release declares.")],
    model: str = DEFAULT_MODEL,
    responses: Annotated[int, typer.Option(help="For the calibration.")] = 16,
    replies: Annotated[int, typer.Option(help="From each honest miner.")] = 16,
    recordings: Annotated[Path, typer.Option(help="The transcripts for fp8-kv.")] = RECORDINGS,
    tail: Annotated[bool, typer.Option(help="Also measure the tail of honest noise.")] = False,
) -> None:
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = Checkpoint.fetch(model, weights=True)
        if kind in (Kind.FP8, Kind.FP8_WEIGHTS):
            weights_only = kind is Kind.FP8_WEIGHTS
            checkpoint = save_quantised(
                checkpoint, Path(folder), "FP8_DYNAMIC", weights_only=weights_only
            )
        release = checkpoint.release(kv_cache="fp8" if kind is Kind.FP8_KV else None)

        # Every miner has finished before the reference loads, so one model is held at a time.
        jobs = probes(checkpoint, release, replies, REPLY_TOKENS)
        rig = Rig.of(checkpoint, release, MinerSettings(cache_gb=0.2))
        if kind is Kind.FP8_KV:
            vllm, q4 = (
                [each for _, each in read_transcripts(recordings / f"{name}.jsonl.gz", release)]
                for name in ("cheat-vllm-fp8-kv", "cheat-llamacpp-q4")
            )
            built_in = served(CHEATS["fp8-kv"].build(rig), jobs, release)
            honest = {"vLLM, FP8 cache": vllm, "built-in engine, FP8 cache": built_in}
            cheat = q4
        else:
            honest = {"built-in engine": served(rig.engine(), jobs, release)}
            gc.collect()
            cheat = served(CHEATS["int4"].build(rig), jobs[:CHEATING_REPLIES], release)
        if release.quantisation.activations:
            honest["compressed-tensors"] = by_compressed_tensors(checkpoint, jobs, release)

        gc.collect()
        calibration = make_calibration(checkpoint, release, responses)
        print(*describe_calibration(calibration), sep="\n", flush=True)
        auditor = Auditor.load(checkpoint.folder, release, calibration)
        for name, transcripts in honest.items():
            print(f"{name}: {Record.of(auditor, transcripts)}", flush=True)
            if tail:
                examined = [Examination(auditor.reference, each) for each in transcripts]
                for each in examined:
                    each.pool()
                print(" ", describe_tail([each.readings for each in examined], calibration))
        print(f"4-bit weights: {Record.of(auditor, cheat, to_strike=True)}")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{time.process_time():.0f} s of CPU time, {peak:.1f} GiB at most")


typer.run(main)
