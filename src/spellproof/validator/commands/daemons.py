"""The commands that run until they are stopped, and the entry by which miners admit them."""

from typing import Annotated

import typer
from pydantic import ValidationError

from spellproof.host.flags import with_settings
from spellproof.host.logs import start_logging
from spellproof.host.program import run_daemon
from spellproof.host.registry import Member
from spellproof.host.registry import entry as registry_entry
from spellproof.host.settings import describe
from spellproof.protocol.faults import SetupError
from spellproof.validator.settings import LocalSettings, ValidatorSettings


@with_settings(
    LocalSettings,
    "port",
    "state",
    "miners",
    "model",
    "host",
    "release",
    "audit_rate",
    "chat_template",
)
def local(settings: LocalSettings) -> None:
    """Run a validator and miners on this machine.

    The API key is SPELLPROOF_API_KEY, or is generated and shown once.
    """
    from spellproof.validator.local import run_local

    run_local(settings)


@with_settings(ValidatorSettings)
def run(settings: ValidatorSettings) -> None:
    """Serve callers from the miners in the registry, until SIGTERM or Ctrl-C."""
    from spellproof.validator.daemon import Validator

    start_logging("validator", settings.log_format)
    run_daemon(Validator.prepare(settings).run)


@with_settings(
    ValidatorSettings,
    "state",
    "database",
    "model",
    "release",
    "calibration",
    "audit_threads",
    "log_format",
)
def worker(settings: ValidatorSettings) -> None:
    """Audit queued transcripts. `run` starts these itself, unless --audit-workers is 0."""
    from spellproof.validator.pinning import pin_release
    from spellproof.validator.reference import load_auditor
    from spellproof.validator.store.database import Database
    from spellproof.validator.worker import Worker

    if settings.releases:
        raise SetupError(
            "a worker audits one release; name it with --release, without [[releases]]"
        )
    start_logging("audit", settings.log_format)
    database = Database.open(settings.state, settings.database, patient=True)
    checkpoint, release, _ = pin_release(settings, weights=True)
    Worker(database, release, load_auditor(settings, checkpoint, release)).run()


@with_settings(ValidatorSettings, "state", "hotkey")
def entry(
    settings: ValidatorSettings,
    name: Annotated[str | None, typer.Option(help="What miners call this validator.")] = None,
) -> None:
    """Print this validator's entry for a miner's registry. Makes the key if there is none."""
    address = settings.identity(settings.state).address
    try:
        member = Member(name=name or f"validator-{address[:8]}", address=address)
    except ValidationError as error:
        raise SetupError(describe(error)) from None
    print(registry_entry("validators", member), end="")
