"""Makes a calibration: measures honest engines, and then tries the result on simulated cheats."""

import logging
import math
import platform
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import msgspec
import numpy as np
import torch
import transformers
from torch import Tensor

from spellproof.audit.calibration import Bands, Calibration, KnownGood, SimulatedCheat, Source
from spellproof.audit.checks import Assessment
from spellproof.audit.comparison import Comparison, passage_of
from spellproof.audit.decode import decode
from spellproof.audit.examination import Examination
from spellproof.audit.limits import TRUSTED
from spellproof.audit.noise import Noise
from spellproof.audit.quantise import cheaper_than
from spellproof.audit.readings import Readings
from spellproof.audit.reference import Passage, Reference
from spellproof.audit.screen import Glance, compare_finely
from spellproof.audit.screen_fit import LEAST_RESPONSES, Sample, fit_screen
from spellproof.protocol.faults import SetupError
from spellproof.protocol.job import Job
from spellproof.protocol.release import Release
from spellproof.protocol.transcript import Transcript

log = logging.getLogger(__name__)

# With fewer steady tokens than this, a source's spread is not known to within a tenth.
LEAST_TOKENS = 100

# Prompts are decoded together while their padded batch holds at most this many ids.
_BATCH_IDS = 2048
# Each cheat is simulated on one response in this many.
_CHEAT_STRIDE = 4
# A known-good reply is cut to this many tokens, as the self-test follows every flag.
_KNOWN_GOOD_TOKENS = 24


@dataclass(frozen=True)
class Recording:
    """Transcripts that the operator knows to be honest."""

    engine: str
    hardware: str
    transcripts: Sequence[Transcript]


def load_reference(folder: Path, release: Release) -> Reference:
    """A float32 release has no rounding to speak of, so its floor is that of a 16-bit type: the
    finer one, unless the model overflows it."""
    if release.dtype != "float32":
        return Reference.load(folder, release, release.dtype)
    reference = Reference.load(folder, release, "float16")
    ids = range(min(64, release.vocab_size, release.context_length))
    if all(logits.isfinite().all() for logits in reference.rounded(ids, len(ids))):
        return reference
    return Reference(reference.model, release, "bfloat16")


def calibrate(
    reference: Reference,
    jobs: Sequence[Job],
    recordings: Sequence[Recording] = (),
    advance: Callable[[], object] = lambda: None,
) -> Calibration:
    """`advance` is called after each job and each recorded transcript."""
    transcripts, own, controls = [], [], []
    quantisers = cheaper_than(reference.release.quantisation.weights)
    cheats: dict[str, list[Sample]] = {name: [] for name in quantisers}
    screening = len(jobs) >= LEAST_RESPONSES and _runs_finely(reference)
    for index, transcript in enumerate(_decode_all(reference, jobs)):
        trial = _Trial(reference, transcript, screening=screening)
        passage = passage_of(transcript)
        controls.append(trial.as_miner(reference.control(*passage)).readings)
        for name, alter in quantisers.items() if index % _CHEAT_STRIDE == 0 else ():
            cheats[name].append(trial.as_miner(reference.rounded(*passage, alter=alter)))
        transcripts.append(transcript)
        own.append(trial.sample)
        advance()

    sways = np.concatenate([each.readings.floors[0].sway for each in own])
    if not (typical_sway := float(np.median(sways))) > 0:
        raise SetupError(f"the model gives no finite logits in {reference.floor_dtype}")
    engine = f"transformers {transformers.__version__} in {reference.floor_dtype}"
    here = hardware(reference.model.device)
    sources = [
        _source(f"{engine}, batched decode", here, _readings(own), typical_sway),
        _source(f"{engine}, unfused attention", here, controls, typical_sway),
    ]
    recorded: list[list[Sample]] = []
    for recording in recordings:
        recorded.append(samples := [])
        for transcript in recording.transcripts:
            samples.append(_Trial(reference, transcript, screening=screening).sample)
            advance()
        source = _source(recording.engine, recording.hardware, _readings(samples), typical_sway)
        sources.append(source)

    floor_dtype: Literal["bfloat16", "float16"]
    floor_dtype = "bfloat16" if reference.floor_dtype == "bfloat16" else "float16"
    calibration = Calibration(
        release=reference.release.id,
        floor_dtype=floor_dtype,
        declared=str(reference.release.quantisation.model_copy(update={"weights": None})),
        typical_sway=typical_sway,
        sources=tuple(sources),
        cheats=(),
        known_good=tuple(_known_good(reference, each) for each in _spread(transcripts)),
    )
    tried = tuple(_try_cheat(name, _readings(each), calibration) for name, each in cheats.items())
    longest = max(job.span for job in jobs)
    screen = fit_screen(calibration, own, recorded, cheats, longest) if screening else None
    return msgspec.structs.replace(calibration, cheats=tried, screen=screen)


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()})"


def _decode_all(reference: Reference, jobs: Sequence[Job]) -> Iterator[Transcript]:
    batch: list[Job] = []
    for job in sorted(jobs, key=lambda job: len(job.prompt_ids)):
        if batch and (len(batch) + 1) * len(job.prompt_ids) > _BATCH_IDS:
            yield from decode(reference, batch)
            batch = []
        batch.append(job)
    yield from decode(reference, batch)


def _runs_finely(reference: Reference) -> bool:
    """Not every architecture's code takes two precisions at once."""
    try:
        next(reference.fine([Passage([0, 0], 1)])[0].logits)
    except (RuntimeError, TypeError, ValueError, AttributeError) as error:
        log.warning("this model cannot be screened in one pass: %s", error)
        return False
    return True


class _Trial:
    """Every pass over one honest transcript."""

    def __init__(self, reference: Reference, transcript: Transcript, *, screening: bool) -> None:
        self._examination = Examination(reference, transcript)
        self._examination.pool()
        self._fine: Comparison = self._examination
        glance = Glance(self._examination.readings, np.empty(0))
        if screening:
            ((_, self._fine, glance),) = compare_finely(reference, [transcript], [()])
        self.sample = Sample(self._examination.readings, glance)

    def as_miner(self, blocks: Iterator[Tensor]) -> Sample:
        """The sample, had the miner reported the logprobs of another pass."""
        logits = list(blocks)

        def reading(comparison: Comparison) -> Readings:
            readings, distance = comparison.readings, comparison.floor(iter(logits)).distance
            return replace(readings, claims=replace(readings.claims, distance=distance))

        glance = replace(self.sample.glance, readings=reading(self._fine))
        return Sample(reading(self._examination), glance)


def _readings(samples: Sequence[Sample]) -> list[Readings]:
    return [each.readings for each in samples]


def _source(engine: str, where: str, readings: Sequence[Readings], typical_sway: float) -> Source:
    noises = (Noise.of(each, typical_sway, pooled=True) for each in readings)
    usable = [noise for noise in noises if noise.measured.any()]
    tokens = sum(int(noise.steady.sum()) for noise in usable)
    if tokens < LEAST_TOKENS:
        raise SetupError(f"{engine} gave {tokens} usable tokens; calibration needs {LEAST_TOKENS}")
    return Source(
        engine=engine,
        hardware=where,
        responses=len(usable),
        tokens=tokens,
        single=Bands.fit(readings, typical_sway, pooled=False),
        pooled=Bands.fit(readings, typical_sway, pooled=True),
    )


def _try_cheat(name: str, readings: Sequence[Readings], calibration: Calibration) -> SimulatedCheat:
    found = [Assessment(each, calibration, TRUSTED, ()) for each in readings]
    return SimulatedCheat(
        name=name,
        ratio=statistics.median(each.ratio or 1.0 for each in found),
        responses=len(found),
        flagged=sum(bool(each.findings) for each in found),
    )


def _spread(transcripts: Sequence[Transcript]) -> list[Transcript]:
    """Of those sorted by prompt length: the first that tries the sampler, and the last."""
    full = [each for each in transcripts if len(each.token_ids) >= _KNOWN_GOOD_TOKENS]
    full = full or [max(transcripts, key=lambda each: len(each.token_ids))]
    first = next((each for each in full if not each.sampling.greedy), full[0])
    return [first] if first is full[-1] else [first, full[-1]]


def _known_good(reference: Reference, transcript: Transcript) -> KnownGood:
    cut = msgspec.structs.replace(
        transcript,
        token_ids=transcript.token_ids[:_KNOWN_GOOD_TOKENS],
        token_logprobs=None,
        top_ids=transcript.top_ids[:_KNOWN_GOOD_TOKENS],
        top_logprobs=np.round(transcript.top_logprobs[:_KNOWN_GOOD_TOKENS], 5).tolist(),
        finish_reason=None,
    )
    readings = Examination(reference, cut).readings
    sway = float(np.median(readings.floors[0].sway))
    if not math.isfinite(sway):
        raise SetupError(f"the model overflows {reference.floor_dtype} on ordinary text")
    distance = readings.claims.distance.shape.round(6).tolist()
    return KnownGood(transcript=cut, distance=distance, sway=sway)
