"""Gives a transcript its verdict, and spends further passes only on those that look wrong."""

import contextlib
import logging
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol, Self

import numpy as np
from msgspec.structs import replace

from spellproof.audit.calibration import Calibration, KnownGood, Screen
from spellproof.audit.checks import Assessment
from spellproof.audit.examination import Examination
from spellproof.audit.form import contradictions, job_of, malformation, prompt_key
from spellproof.audit.limits import FLAGRANT, HOSTILE, SCREEN, TRUSTED, UNPOOLED, Limits
from spellproof.audit.masking import replay_grammar
from spellproof.audit.readings import Readings
from spellproof.audit.reference import Reference
from spellproof.audit.screen import Glance, compare_finely
from spellproof.audit.verdict import Outcome, Verdict
from spellproof.host.files import read_text
from spellproof.protocol.grammar import Grammars
from spellproof.protocol.release import Release
from spellproof.protocol.transcript import Transcript

log = logging.getLogger(__name__)

# How far a known-good transcript's readings may move, as a share of the typical sway. float32 has
# 13 more bits than either 16-bit type, so other hardware should move them far less.
_EXACT_DRIFT = 0.05
# And its median sway, as a factor: about five standard errors of a median over 24 positions.
_SWAY_DRIFT = 1.4

_BROKEN = "the reference failed its self-test on the calibration's known-good transcripts"


class Subject(Protocol):
    """An examination, or a record of one."""

    readings: Readings

    def pool(self) -> None: ...

    def add_control(self) -> None: ...


class Auditor:
    def __init__(
        self, reference: Reference, calibration: Calibration, tokenizer_json: str = ""
    ) -> None:
        calibration.require(reference.release)
        self.reference = reference
        self.calibration = calibration
        self._grammars = Grammars(tokenizer_json, reference.release)
        self._lock = threading.RLock()

    @classmethod
    def load(cls, folder: Path, release: Release, calibration: Calibration) -> Self:
        calibration.require(release)
        reference = Reference.load(folder, release, calibration.floor_dtype)
        return cls(reference, calibration, read_text(folder / "tokenizer.json"))

    def audit(self, transcript: Transcript, *, probe: bool) -> Verdict:
        """`probe` says that the prompt is trusted: no caller chose it."""
        release = self.reference.release
        if fault := malformation(transcript, release):
            return Verdict(outcome=Outcome.SOFT_MISS, note=f"malformed transcript: {fault}")
        masks: list[bytes] = []
        if transcript.sampling.grammar:
            try:
                transcript, masks, finding = replay_grammar(transcript, self._grammars)
            except ValueError as error:
                return Verdict(outcome=Outcome.VOID, note=f"no grammar can be replayed: {error}")
            if finding:
                key = prompt_key(transcript)
                return Verdict(
                    outcome=Outcome.SUSPECT, findings=(finding,), flagrant=True, prompt_key=key
                )
        if not transcript.token_ids:
            return Verdict(outcome=Outcome.PASS, prompt_key=prompt_key(transcript))
        with self._lock:
            try:
                examination = Examination(self.reference, transcript, masks)
                verdict = judge(transcript, examination, release, self.calibration, probe=probe)
            except (RuntimeError, MemoryError) as error:
                log.exception("the reference failed")
                return Verdict(outcome=Outcome.VOID, note=f"the reference failed: {error}")
            # A broken reference either fails everyone, or finds every position unstable.
            in_doubt = verdict.outcome is Outcome.SUSPECT or not verdict.tokens
            if in_doubt and not self._reads_true(self._most_like(transcript)):
                return Verdict(outcome=Outcome.VOID, note=_BROKEN)
            return verdict

    def screen(self, transcripts: Sequence[Transcript]) -> list[Verdict | None]:
        """For callers' jobs of miners that nothing speaks against: a pass for each transcript that
        one pass clears, and none for each that needs `audit`."""
        verdicts: list[Verdict | None] = [None] * len(transcripts)
        covered = (at for at, each in enumerate(transcripts) if _screen_for(each, self.calibration))
        found = ((at, self._masks_if_sound(transcripts[at])) for at in covered)
        masks = {at: masks for at, masks in found if masks is not None}
        places, sound = [*masks], [transcripts[at] for at in masks]
        with self._lock:
            try:
                for at, _, glance in compare_finely(self.reference, sound, [*masks.values()]):
                    verdict = clear(sound[at], glance, self.reference.release, self.calibration)
                    verdicts[places[at]] = verdict
            except (RuntimeError, MemoryError):
                log.exception("the screen failed")
        return verdicts

    def _masks_if_sound(self, transcript: Transcript) -> list[bytes] | None:
        if not transcript.token_ids or malformation(transcript, self.reference.release):
            return None
        if not transcript.sampling.grammar:
            return []
        with contextlib.suppress(ValueError):
            masks = replay_grammar(transcript, self._grammars).masks
            if len(masks) == len(transcript.token_ids):
                return masks
        return None

    def self_test(self) -> bool:
        """Whether the reference still reads every known-good transcript as it did at first."""
        with self._lock:
            return all(map(self._reads_true, self.calibration.known_good))

    def _most_like(self, transcript: Transcript) -> KnownGood:
        """The longest that costs little beside the audit, as some faults show only at length."""
        by_length = sorted(self.calibration.known_good, key=lambda good: _length(good.transcript))
        fitting = [
            good for good in by_length if _length(good.transcript) <= 2 * _length(transcript)
        ]
        return fitting[-1] if fitting else by_length[0]

    def _reads_true(self, good: KnownGood) -> bool:
        try:
            examination = Examination(self.reference, good.transcript)
            examination.add_rerouted()
        except (RuntimeError, MemoryError):
            log.exception("the reference failed")
            return False
        readings = examination.readings
        drift = np.abs(readings.claims.distance.shape - good.distance).mean()
        sway = np.median(readings.floors[0].sway)
        return bool(
            drift < _EXACT_DRIFT * self.calibration.typical_sway
            and good.sway / _SWAY_DRIFT < sway < good.sway * _SWAY_DRIFT
            and not Assessment(readings, self.calibration, FLAGRANT, ()).findings
        )


def clear(
    transcript: Transcript, glance: Glance, release: Release, calibration: Calibration
) -> Verdict | None:
    """A pass, if the screen finds nothing at all."""
    screen = _screen_for(transcript, calibration)
    if screen is None or not np.isfinite(glance.traits).all():
        return None
    readings, stops = (
        glance.with_forecast(screen, calibration.typical_sway),
        job_of(transcript).stop_ids(release),
    )
    found = Assessment(readings, calibration, SCREEN, stops)
    if found.findings or not found.steady or any(contradictions(transcript, release)):
        return None
    key = prompt_key(transcript)
    return Verdict(
        outcome=Outcome.PASS, tokens=found.tokens, ratio=found.ratio, screened=True, prompt_key=key
    )


def judge(
    transcript: Transcript,
    subject: Subject,
    release: Release,
    calibration: Calibration,
    *,
    probe: bool,
) -> Verdict:
    """The verdict of a reference that is taken to be sound."""
    stops = job_of(transcript).stop_ids(release)

    def under(limits: Limits) -> Verdict:
        found = Assessment(subject.readings, calibration, limits, stops)
        return Verdict(
            outcome=Outcome.SUSPECT if found.findings else Outcome.PASS,
            tokens=found.tokens,
            ratio=found.ratio,
            findings=found.findings,
            prompt_key=prompt_key(transcript),
        )

    verdict = under(UNPOOLED)
    if false := tuple(contradictions(transcript, release)):
        return replace(verdict, outcome=Outcome.SUSPECT, findings=false, flagrant=True)
    if not verdict.findings:
        return verdict
    subject.pool()
    verdict = under(TRUSTED)
    if not verdict.findings:
        return verdict
    if probe:
        return replace(verdict, flagrant=bool(under(FLAGRANT).findings))
    if under(HOSTILE).findings:
        subject.add_control()
        if (strict := under(HOSTILE)).findings:
            return replace(strict, flagrant=True)
    note = f"set aside, as a caller chose the prompt: {verdict.findings[0].message}"
    return replace(verdict, outcome=Outcome.PASS, findings=(), doubtful=True, note=note)


def _screen_for(transcript: Transcript, calibration: Calibration) -> Screen | None:
    screen = calibration.screen
    return screen if screen and _length(transcript) <= screen.longest else None


def _length(transcript: Transcript) -> int:
    return len(transcript.prompt_ids) + len(transcript.resumed_ids) + len(transcript.token_ids)
