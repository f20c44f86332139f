"""`spellproof-validator`."""

from spellproof.host.program import command_line, run_command_line
from spellproof.validator.commands import (
    audit,
    backups,
    daemons,
    keys,
    miners,
    release,
    strikes,
    weights,
)

app = command_line("Serve callers from miners that nobody trusts, audit the work, and pay for it.")

for command in (
    daemons.local,
    daemons.run,
    daemons.worker,
    daemons.entry,
    release.release,
    release.calibrate,
    audit.audit,
    keys.usage,
    miners.ledger,
    weights.weights,
    backups.backup,
    backups.restore,
):
    app.command()(command)
app.add_typer(keys.app, name="keys")
app.add_typer(miners.app, name="miners")
app.add_typer(strikes.app, name="strikes")


def main() -> None:
    run_command_line(app)
