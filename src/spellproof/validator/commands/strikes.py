"""Export the evidence of a strike, and check someone else's."""

from pathlib import Path
from typing import Annotated

import typer

from spellproof.audit.verdict import Outcome
from spellproof.host.files import read_text, write_private
from spellproof.host.flags import with_settings
from spellproof.host.logs import printable
from spellproof.host.program import command_line
from spellproof.protocol.faults import SetupError
from spellproof.validator.commands.miners import MinerArgument, ReleaseOption, find_miner
from spellproof.validator.commands.shell import open_store
from spellproof.validator.explain import describe_verdict, timestamp
from spellproof.validator.settings import ValidatorSettings

app = command_line("Export the evidence of a strike, or check an export.")


@app.command()
@with_settings(ValidatorSettings, "state", "database", "hotkey")
def export(
    settings: ValidatorSettings,
    miner: MinerArgument,
    out: Annotated[Path, typer.Option(help="The file to write.")],
    on: ReleaseOption = None,
) -> None:
    """Write the signed transcripts behind a miner's latest strike. They hold callers' prompts."""
    from spellproof.validator import bundle

    database = open_store(settings)
    _, seat = find_miner(database, miner, on)
    content = database.read(bundle.export, settings.identity(settings.state), *seat)
    try:
        exhibits = bundle.authenticate(content).exhibits
    except bundle.Forgery:
        raise SetupError(
            f"the key in {settings.hotkey or settings.state} is not the one that miners signed for"
        ) from None
    write_private(out, content + b"\n")
    callers = sum(not exhibit.probe for exhibit in exhibits)
    print(f"Wrote {len(exhibits)} signed transcripts to {out}; {callers} hold callers' prompts.")


@app.command()
@with_settings(ValidatorSettings, "state", "model", "calibration", "audit_threads")
def check(settings: ValidatorSettings, file: Path) -> None:
    """Verify a bundle's signatures, and score its transcripts on this machine's reference.

    Exits 0 if it is authentic and most of its flags stand, and 1 if not. No standing changes.
    """
    from spellproof.host.checkpoint import Checkpoint
    from spellproof.validator.bundle import Forgery, authenticate

    try:
        bundle = authenticate(read_text(file).encode())
    except Forgery as forgery:
        print(f"Not authentic: {printable(str(forgery))}.")
        raise typer.Exit(1) from None
    print(f"Validator {bundle.validator} struck at {timestamp(bundle.struck_at)}.")
    print(f"Miner {printable(bundle.miner)} signed all {len(bundle.exhibits)} transcripts.")

    from spellproof.validator.reference import load_auditor

    release = bundle.pinned()
    auditor = load_auditor(settings, Checkpoint.of(release, settings.model, weights=True), release)
    standing = 0
    for number, exhibit in enumerate(bundle.exhibits, 1):
        # Someone else chose these prompts, so they get no more trust than a caller's.
        verdict = auditor.audit(exhibit.transcript, probe=False)
        standing += verdict.outcome is Outcome.SUSPECT
        print(f"  {number}: {printable(describe_verdict(verdict))}")
    print(f"{standing} of {len(bundle.exhibits)} flags stand on this reference.")
    raise typer.Exit(int(2 * standing <= len(bundle.exhibits)))
