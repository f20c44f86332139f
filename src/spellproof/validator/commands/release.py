"""`release` and `calibrate`: pin a model, and measure its honest noise."""

import math
import random
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from spellproof.protocol.faults import SetupError

if TYPE_CHECKING:
    from spellproof.audit.calibrate import Recording
    from spellproof.audit.calibration import Calibration
    from spellproof.audit.reference import Reference
    from spellproof.host.checkpoint import Checkpoint
    from spellproof.protocol.release import Release

# How many responses a calibration measures. Fewer give wider limits, and so a blunter audit.
RESPONSES = 96
QUICK_RESPONSES = 12

# Noise does not depend on how long a reply is, so calibration keeps them brief.
_REPLY_TOKENS = 48
# The one long prompt, which becomes the self-test of long prefill, has this many ids per response.
_LONG_PROMPT_SCALE = 12
_LONGEST_PROMPT = 1200


class Dtype(StrEnum):
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT32 = "float32"


class EightBit(StrEnum):
    FP8 = "fp8"
    INT8 = "int8"


class CacheDtype(StrEnum):
    FP8 = "fp8"


Responses = Annotated[int, typer.Option(min=8, help="How many honest responses to measure.")]
Recorded = Annotated[
    list[str] | None,
    typer.Option(
        metavar="HARDWARE=FILE",
        help="Honest transcripts from another engine or machine, to cover as well. Repeatable.",
    ),
]


def release(
    model: Annotated[str, typer.Argument(help="A name on the Hugging Face hub, or a folder.")],
    out: Annotated[Path, typer.Option(help="The folder to write the files to.")] = Path(),
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit.")] = None,
    dtype: Annotated[Dtype | None, typer.Option(help="Default: as the model was saved.")] = None,
    kv_cache: Annotated[
        CacheDtype | None, typer.Option(help="Let miners keep the KV cache in this precision.")
    ] = None,
    activations: Annotated[
        EightBit | None,
        typer.Option(help="Let miners round activations. Default: as the checkpoint states."),
    ] = None,
    context_length: Annotated[
        int | None, typer.Option(min=64, help="Serve a shorter context than the model's.")
    ] = None,
    responses: Responses = RESPONSES,
    recorded: Recorded = None,
) -> None:
    """Pin and calibrate a model: writes release.json, calibration.json and vectors.json."""
    from spellproof.audit.calibrate import load_reference
    from spellproof.host.checkpoint import Checkpoint
    from spellproof.host.files import private_folder, write_private
    from spellproof.host.weights import text_settings

    # What cannot be audited is refused before its weights are downloaded.
    checkpoint = Checkpoint.fetch(model, revision, weights=False)
    pinned = checkpoint.release(
        dtype.value if dtype else None,
        activations=activations.value if activations else None,
        kv_cache=kv_cache.value if kv_cache else None,
        context_length=context_length,
        defaults=text_settings(checkpoint.folder) if checkpoint.is_wrapper else None,
    )
    checkpoint = Checkpoint.fetch(model, checkpoint.revision, weights=True)
    path = private_folder(out) / "release.json"
    _calibrate_to(out / "calibration.json", checkpoint, pinned, responses, recorded or [])
    reference = load_reference(checkpoint.folder, pinned)
    _record_vectors(out / "vectors.json", checkpoint, reference)
    write_private(path, pinned.model_dump_json(indent=2).encode() + b"\n")
    declared = f" with {pinned.quantisation}" if str(pinned.quantisation) else ""
    typer.echo(f"Wrote {path}: release {pinned.id}, in {pinned.dtype}{declared}.")
    typer.echo("\n".join(_describe_needs(reference)))


def calibrate(
    release: Annotated[Path, typer.Argument(help="A release.json.")],
    out: Annotated[
        Path | None, typer.Option(help="Default: calibration.json, beside the release.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="A copy of the release's files.")] = None,
    responses: Responses = RESPONSES,
    recorded: Recorded = None,
) -> None:
    """Measure a release's honest noise again, or with recordings from other hardware."""
    from spellproof.host.checkpoint import Checkpoint, read_release
    from spellproof.host.files import private_folder

    pinned = read_release(release)
    out = out or release.with_name("calibration.json")
    private_folder(out.parent)
    checkpoint = Checkpoint.of(pinned, model, weights=True)
    _calibrate_to(out, checkpoint, pinned, responses, recorded or [])


def make_calibration(
    checkpoint: "Checkpoint",
    release: "Release",
    responses: int = QUICK_RESPONSES,
    recordings: "Sequence[Recording]" = (),
) -> "Calibration":
    """By default a quick one, for the first start on a model that has none. Shows its progress."""
    from msgspec.structs import replace

    from spellproof.audit import calibrate as measurement
    from spellproof.protocol.job import Job
    from spellproof.validator.commands.progress import progress
    from spellproof.validator.probes import ProbeMaker
    from spellproof.validator.text.prompt import Prompter

    # Seeded, so that a calibration can be repeated. Its prompts are never sent to a miner.
    maker = ProbeMaker(Prompter.load(checkpoint, release), release, random.Random("calibration"))
    lengths = [0] * (responses - 1) + [min(_LONG_PROMPT_SCALE * responses, _LONGEST_PROMPT)]
    jobs = []
    for length in lengths:
        ids, sampling = maker.make(
            short=False, context_length=release.context_length, seeded=True, prompt_tokens=length
        )
        room = min(_REPLY_TOKENS, release.context_length - len(ids))
        jobs.append(Job(id="", prompt_ids=ids, sampling=replace(sampling, max_tokens=room)))
    total = len(jobs) + sum(len(recording.transcripts) for recording in recordings)
    with progress("Calibrating", total) as advance:
        reference = measurement.load_reference(checkpoint.folder, release)
        return measurement.calibrate(reference, jobs, recordings, advance)


def describe_calibration(calibration: "Calibration") -> list[str]:
    """What it covers, and what it can and cannot tell apart."""
    from spellproof.host.logs import printable

    declared = calibration.declared
    rounding = calibration.floor_dtype + (f", with {declared}," if declared else "")
    lines = [
        f"Rounding to {rounding} moves a logit by {calibration.typical_sway:.3g}.",
        "Honest engines covered, with their noise-floor ratio:",
        *(
            f"  {math.exp(source.pooled.shape.mean):.2f}  {printable(source.engine)}, on "
            f"{printable(source.hardware)} ({source.tokens} tokens)"
            for source in calibration.sources
        ),
        "Simulated cheats:",
        *(
            f"  {cheat.ratio:.2f}  {cheat.name}: "
            f"{'told apart' if cheat.told_apart else 'CANNOT be told apart'} "
            f"({cheat.flagged} of {cheat.responses} responses flagged)"
            for cheat in calibration.cheats
        ),
    ]
    if screen := calibration.screen:
        lines.append(f"The one-pass screen clears {screen.cleared:.0%} of honest responses.")
    else:
        lines.append("There is no one-pass screen, so every audit takes two passes or more.")
    if not all(cheat.told_apart for cheat in calibration.cheats):
        remedy = "a release with --dtype float16 may be sharper"
        if calibration.floor_dtype == "float16":
            remedy = "check that every recording is honest"
        if declared:
            remedy = "that is the price of the rounding that this release declares"
        lines.append(f"Honest noise hides some cheats; {remedy}.")
    return lines


def _calibrate_to(
    path: Path, checkpoint: "Checkpoint", release: "Release", responses: int, recorded: list[str]
) -> None:
    from spellproof.audit.calibration import write_calibration

    recordings = [_recording(option, release) for option in recorded]
    calibration = make_calibration(checkpoint, release, responses, recordings)
    write_calibration(path, calibration)
    typer.echo("\n".join([*describe_calibration(calibration), f"Wrote {path}."]))


def _describe_needs(reference: "Reference") -> list[str]:
    from spellproof.audit.calibrate import hardware
    from spellproof.audit.needs import needs

    timed, *scaled = needs(reference)
    return [
        f"An audit worker on this {hardware(reference.model.device)} needs, for each audit:",
        *(
            f"  {need.tokens:>9,} tokens: {need.memory / 2**30:6.1f} GiB, {need.seconds:7.1f} s "
            f"({'timed' if need is timed else 'estimated'})"
            for need in (timed, *scaled)
        ),
    ]


def _record_vectors(path: Path, checkpoint: "Checkpoint", reference: "Reference") -> None:
    from spellproof.audit.trial_jobs import trial_jobs
    from spellproof.audit.vectors import record_vectors
    from spellproof.validator.commands.progress import progress

    jobs = trial_jobs(checkpoint.folder, reference.release)
    with progress("Recording vectors", len(jobs)) as advance:
        record_vectors(path, reference, jobs, advance)
    typer.echo(f"Wrote {path}, with which miners check their engines.")


def _recording(option: str, release: "Release") -> "Recording":
    from spellproof.audit.calibrate import Recording
    from spellproof.audit.transcript_file import read_transcripts

    hardware, _, file = option.partition("=")
    if not (hardware and file):
        raise SetupError(f"--recorded takes HARDWARE=FILE, such as H100=vllm.jsonl, not {option}")
    path = Path(file).expanduser()
    transcripts = [each for _, each in read_transcripts(path, release) if each.token_ids]
    return Recording(path.name, hardware, transcripts)
