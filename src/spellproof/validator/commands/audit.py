"""`audit`: judges a file of transcripts as one miner's work on trusted prompts."""

import json
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from spellproof.protocol.faults import SetupError

if TYPE_CHECKING:
    from spellproof.audit.auditor import Auditor
    from spellproof.audit.verdict import Verdict
    from spellproof.host.checkpoint import Checkpoint
    from spellproof.protocol.release import Release
    from spellproof.protocol.transcript import Transcript
    from spellproof.protocol.vocabulary import Vocabulary


def audit(
    file: Annotated[Path, typer.Argument(help="Transcripts as JSON Lines, plain or .gz.")],
    model: Annotated[
        str | None,
        typer.Option(envvar="SPELLPROOF_MODEL", help="A name on the hub, or a folder."),
    ] = None,
    release: Annotated[
        Path | None, typer.Option(envvar="SPELLPROOF_RELEASE", help="A release.json.")
    ] = None,
    calibration: Annotated[
        Path | None,
        typer.Option(
            envvar="SPELLPROOF_CALIBRATION",
            help="Default: the one beside the release, the shipped one, or a quick new one.",
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="One JSON object a line.")] = False,
) -> None:
    """Audit a file of transcripts. Exits 0, 1 if the miner is convicted, or 2 on bad input."""
    import msgspec

    from spellproof.audit.sequential import Suspicion
    from spellproof.audit.transcript_file import read_transcripts
    from spellproof.audit.verdict import Outcome
    from spellproof.validator.commands.progress import progress

    if not file.is_file():
        raise SetupError(f"{file} is not a file")
    checkpoint, pinned = _pin(model, release)
    # Read through once first, so that a bad line is reported before any slow work.
    total = sum(1 for _ in read_transcripts(file, pinned))
    if release and not calibration and release.with_name("calibration.json").exists():
        calibration = release.with_name("calibration.json")
    auditor = _load_auditor(checkpoint, pinned, calibration)
    vocabulary = checkpoint.vocabulary(pinned)

    suspicion, tokens, outcomes = Suspicion(), 0, Counter[str]()
    strike: tuple[int, int] | None = None  # the line, and the tokens through it
    with progress("Auditing", total, quiet=as_json) as advance:
        for line, transcript in read_transcripts(file, pinned):
            verdict = auditor.audit(transcript, probe=True)
            if verdict.outcome is Outcome.VOID:
                raise SetupError(f"no verdict from line {line} on: {verdict.note}")
            outcomes[verdict.outcome] += 1
            tokens += len(transcript.token_ids)
            suspicion = suspicion.after(verdict, probe=True)
            if suspicion.convicted and not strike:
                strike = line, tokens
            if as_json:
                fields: dict[str, Any] = msgspec.to_builtins(verdict)
                del fields["doubtful"]
                _emit({"line": line, "verdict": fields.pop("outcome")} | fields)
            else:
                print(*_explain(line, transcript, verdict, vocabulary), sep="\n", flush=True)
            advance()

    suspect = outcomes[Outcome.SUSPECT]
    if as_json:
        summary = {"convicted": bool(strike), "tokens_to_convict": strike and strike[1]}
        _emit(summary | {"transcripts": total, "suspect": suspect, "tokens": tokens})
    else:
        print(f"\n{suspect} of {total} transcripts are suspect ({tokens} tokens).")
        if strike:
            print(f"CONVICTED at line {strike[0]}, after {strike[1]} tokens.")
        else:
            print(
                f"Not convicted. The evidence is {suspicion.progress:.0%} of the way to a strike."
            )
    raise typer.Exit(1 if strike else 0)


def _pin(model: str | None, release: Path | None) -> "tuple[Checkpoint, Release]":
    from spellproof.host.checkpoint import Checkpoint, read_release
    from spellproof.host.settings import DEFAULT_MODEL

    if release:
        pinned = read_release(release)
        return Checkpoint.of(pinned, model, weights=True), pinned
    checkpoint = Checkpoint.fetch(model or DEFAULT_MODEL, weights=True)
    return checkpoint, checkpoint.release()


def _load_auditor(checkpoint: "Checkpoint", release: "Release", path: Path | None) -> "Auditor":
    from spellproof.audit.auditor import Auditor
    from spellproof.audit.calibration import read_calibration, shipped_calibration
    from spellproof.validator.commands.release import make_calibration

    calibration = read_calibration(path) if path else shipped_calibration(release)
    calibration = calibration or make_calibration(checkpoint, release)
    return Auditor.load(checkpoint.folder, release, calibration)


def _emit(fields: dict[str, Any]) -> None:
    print(json.dumps(fields), flush=True)


def _explain(
    line: int, transcript: "Transcript", verdict: "Verdict", vocabulary: "Vocabulary"
) -> list[str]:
    def spelled(token: int) -> str:
        return repr(vocabulary.spellings[token].decode(errors="backslashreplace"))

    count = len(transcript.token_ids)
    facts = [f"{count} token{'s' * (count != 1)}"]
    if verdict.tokens < count:
        facts.append(f"{count - verdict.tokens} too unstable to judge")
    if verdict.ratio is not None:
        facts.append(f"noise-floor ratio {verdict.ratio:.2f}")
    lines = [f"line {line}: {verdict.outcome} ({', '.join(facts)})"]
    for finding in verdict.findings:
        lines.append(f"  {finding.check}: {finding.message}")
        if finding.expected is not None:
            written = spelled(transcript.token_ids[finding.positions[0]])
            lines.append(f"    written {written}, expected {spelled(finding.expected)}")
    return lines + ([f"  {verdict.note}"] if verdict.note else [])
