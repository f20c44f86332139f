"""Whose fault it is shows in the type."""

from enum import StrEnum


class CallerError(Exception):
    """A request that we refuse, in the terms of OpenAI's error object."""

    def __init__(
        self,
        message: str,
        *,
        status: int = 400,
        code: str | None = None,
        param: str | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param
        self.retry_after = retry_after


class MissReason(StrEnum):
    """Why a miner failed, where the failure proves no dishonesty."""

    MISSPELLED = "misspelled"
    MALFORMED_FRAME = "malformed_frame"
    LINK_LOST = "link_lost"
    TIMEOUT = "timeout"
    TOO_SLOW = "too_slow"
    REFUSED_SLOT = "refused_slot"
    ENGINE_FAILED = "engine_failed"
    ENDED_EARLY = "ended_early"
    OVERRUN = "overrun"
    UNSIGNED = "unsigned"


class MinerFault(Exception):
    """A soft miss: it lowers a miner's pay and traffic, and never strikes."""

    def __init__(self, reason: MissReason, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


class ValidatorFault(Exception):
    """The validator's own failure. It never counts for or against a miner."""

    def __init__(self, message: str, *, code: str = "server_error") -> None:
        super().__init__(message)
        self.code = code


class ProtocolError(Exception):
    """The peer, on either end of a link, sent something that the protocol does not allow."""


class SetupError(Exception):
    """Something that the operator must fix. Programs print the message and exit with status 2."""
