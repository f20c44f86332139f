"""`audit`: judges a file of transcripts as one miner's work on trusted prompts."""

import json
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from spellproof.host.flags import with_settings
from spellproof.host.settings import DEFAULT_MODEL
from spellproof.protocol.faults import SetupError
from spellproof.validator.settings import ValidatorSettings

if TYPE_CHECKING:
    from spellproof.audit.verdict import Verdict
    from spellproof.host.checkpoint import Checkpoint
    from spellproof.protocol.release import Release
    from spellproof.protocol.transcript import Transcript
    from spellproof.protocol.vocabulary import Vocabulary


@with_settings(ValidatorSettings, "model", "release", "calibration", "state", "audit_threads")
def audit(
    settings: ValidatorSettings,
    file: Annotated[Path, typer.Argument(help="Transcripts as JSON Lines, plain or .gz.")],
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
    checkpoint, pinned = _pin(settings)
    # Read through once first, so that a bad line is reported before any slow work.
    total = sum(1 for _ in read_transcripts(file, pinned))
    from spellproof.validator.reference import load_auditor

    auditor = load_auditor(settings, checkpoint, pinned)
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
                del fields["doubtful"], fields["screened"]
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


def _pin(settings: ValidatorSettings) -> "tuple[Checkpoint, Release]":
    """Unlike a daemon's start, this leaves what the state folder has pinned alone."""
    from spellproof.host.checkpoint import Checkpoint, read_release

    if settings.release:
        release = read_release(settings.release)
        return Checkpoint.of(release, settings.model, weights=True), release
    checkpoint = Checkpoint.fetch(settings.model or DEFAULT_MODEL, weights=True)
    return checkpoint, checkpoint.release()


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
