"""scripts/bench noise"""

from typing import Annotated

import torch
import typer

from scripts.benchmarks._workload import ModelOption, Workload, free_memory
from scripts.benchmarks.models.miners import Record, probes, served
from spellproof.audit.auditor import Auditor
from spellproof.audit.calibrate import hardware
from spellproof.audit.reference import Reference
from spellproof.audit.verdict import Outcome
from spellproof.host.settings import DEFAULT_MODEL
from spellproof.host.weights import best_device, load_model
from spellproof.miner.settings import MinerSettings
from spellproof.soak.cheats import Rig
from spellproof.soak.cheats.weights import int8, quantised

REPLY_TOKENS = 32
CHEATING_REPLIES = 8


def compare(workload: Workload, replies: int) -> bool:
    """Returns whether every reference works, and convicts no honest miner."""
    checkpoint, release, calibration = workload.checkpoint, workload.release, workload.calibration
    devices = dict.fromkeys((best_device(), torch.device("cpu")))
    rig = Rig.of(checkpoint, release, MinerSettings(cache_gb=1))
    jobs = probes(checkpoint, release, replies, REPLY_TOKENS)

    def load(device: torch.device):
        """In the release's own precision, which is the noisiest that is honest."""
        free_memory()
        return load_model(checkpoint.folder, getattr(torch, release.dtype), device)

    honest, cheating = {}, {}
    for device in devices:
        honest[device] = served(rig.engine(load(device)), jobs, release)
        cheat = rig.engine(quantised(load(device), int8))
        cheating[device] = served(cheat, jobs[:CHEATING_REPLIES], release)
        del cheat

    def judge_on(place: torch.device) -> bool:
        auditor = Auditor(Reference(load(place), release, calibration.floor_dtype), calibration)
        is_sound = auditor.self_test()
        print(f"Reference on {hardware(place)}: self-test {'passed' if is_sound else 'FAILED'}")
        for device in devices:
            record = Record.of(auditor, honest[device])
            print(f"  honest, on {hardware(device)}: {record}")
            cheat = Record.of(auditor, cheating[device], to_strike=True)
            print(f"  int8, on {hardware(device)}: {cheat}", flush=True)
            is_sound &= record.tokens_to_convict is None
            is_sound &= all(each.outcome is not Outcome.VOID for each in record.verdicts)
        return is_sound

    return all([*map(judge_on, devices)])


def main(
    model: ModelOption = DEFAULT_MODEL,
    replies: Annotated[int, typer.Option(min=1, help="From each honest miner.")] = 32,
) -> None:
    """Measures the noise-floor ratio of honest and of 8-bit miners, with the miner and the
    reference each on the GPU and on the CPU. Exits 1 if a reference fails, or convicts an
    honest one."""
    workload = Workload(model)
    print(workload.title)
    raise typer.Exit(0 if compare(workload, replies) else 1)


if __name__ == "__main__":
    typer.run(main)
