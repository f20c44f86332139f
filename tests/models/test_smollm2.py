"""Quantised releases of the real model. No calibration here sees a transcript that it judges."""

from pathlib import Path

import pytest

from scripts.benchmarks.models.checkpoints import save_quantised
from scripts.benchmarks.models.miners import Record, probes, served
from spellproof.audit.auditor import Auditor
from spellproof.audit.calibrate import calibrate, load_reference
from spellproof.audit.transcript_file import read_transcripts
from spellproof.soak.cheats import CHEATS, Rig

pytestmark = pytest.mark.model

RECORDINGS = Path(__file__).parents[1] / "data" / "transcripts"


def auditor_for(checkpoint, release, jobs) -> Auditor:
    reference = load_reference(checkpoint.folder, release)
    return Auditor(reference, calibrate(reference, jobs))


def test_under_a_declared_fp8_cache_vllm_passes_and_four_bit_weights_are_convicted(checkpoint):
    release = checkpoint.release(kv_cache="fp8")
    auditor = auditor_for(checkpoint, release, probes(checkpoint, release, 6, 32))

    def record(name):
        lines = read_transcripts(RECORDINGS / f"{name}.jsonl.gz", release)
        return Record.of(auditor, [transcript for _, transcript in lines], to_strike=True)

    assert record("cheat-vllm-fp8-kv").passed == 4
    assert record("cheat-llamacpp-q4").tokens_to_convict


def test_under_fp8_weights_an_honest_miner_passes_and_a_four_bit_one_is_convicted(
    checkpoint, tmp_path
):
    checkpoint = save_quantised(checkpoint, tmp_path, "FP8_DYNAMIC")
    release = checkpoint.release()
    jobs = probes(checkpoint, release, 11, 32)
    auditor, rig = auditor_for(checkpoint, release, jobs[:6]), Rig.of(checkpoint, release)
    assert Record.of(auditor, served(rig.engine(), jobs[6:], release)).passed == 5
    four_bit = served(CHEATS["int4"].build(rig), jobs[6:], release)
    assert Record.of(auditor, four_bit, to_strike=True).tokens_to_convict
