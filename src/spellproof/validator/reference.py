"""Loads the auditor for a release, with the calibration that belongs to it."""

import logging

import torch

from spellproof.audit.auditor import Auditor
from spellproof.audit.calibration import (
    write_calibration,
)
from spellproof.host.checkpoint import Checkpoint
from spellproof.host.files import private_folder
from spellproof.protocol.release import Release
from spellproof.validator.commands.release import describe_calibration, make_calibration
from spellproof.validator.pinning import find_calibration, made_calibration_file
from spellproof.validator.settings import ValidatorSettings

log = logging.getLogger(__name__)


def load_auditor(settings: ValidatorSettings, checkpoint: Checkpoint, release: Release) -> Auditor:
    if settings.audit_threads:
        torch.set_num_threads(settings.audit_threads)
    calibration = find_calibration(settings, release)
    if calibration is None:
        log.warning("this release has no calibration; making a quick one for this hardware")
        calibration = make_calibration(checkpoint, release)
        private_folder(settings.state)
        write_calibration(made_calibration_file(settings, release), calibration)
        for line in describe_calibration(calibration):
            log.warning("%s", line)
    return Auditor.load(checkpoint.folder, release, calibration)
