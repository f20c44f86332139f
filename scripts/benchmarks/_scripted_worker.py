"""The real audit worker around an auditor that passes everything, for scripted miners."""

from spellproof.audit.verdict import Outcome, Verdict
from spellproof.host.checkpoint import read_release
from spellproof.host.flags import with_settings
from spellproof.host.logs import start_logging
from spellproof.host.program import command_line, run_command_line
from spellproof.protocol.transcript import Transcript
from spellproof.validator.settings import ValidatorSettings
from spellproof.validator.store.database import Database
from spellproof.validator.worker import Worker

app = command_line(__doc__)


class Credulous:
    def audit(self, transcript: Transcript, *, probe: bool) -> Verdict:
        return Verdict(outcome=Outcome.PASS, tokens=len(transcript.token_ids))

    def screen(self, transcripts: list[Transcript]) -> list[Verdict | None]:
        return [None] * len(transcripts)


@app.command()
@with_settings(ValidatorSettings)
def main(settings: ValidatorSettings) -> None:
    start_logging("audit")
    database = Database.open(settings.state, settings.database, patient=True)
    Worker(database, read_release(settings.release), Credulous()).run()


if __name__ == "__main__":
    run_command_line(app)
