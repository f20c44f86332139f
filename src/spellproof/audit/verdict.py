"""What the validator concludes about a transcript. The gateway reads these, so no torch here."""

from enum import StrEnum

from msgspec import Struct


class Outcome(StrEnum):
    PASS = "pass"
    SOFT_MISS = "soft_miss"  # a failure that proves no dishonesty
    SUSPECT = "suspect"  # a check failed: evidence, not a conviction
    VOID = "void"  # the validator's own fault


class Check(StrEnum):
    FINGERPRINT = "fingerprint"
    SAMPLER = "sampler"
    STOPPING = "stopping"


class Finding(Struct, frozen=True, kw_only=True):
    check: Check
    message: str  # in plain words, with no text from the prompt or the reply
    positions: tuple[int, ...] = ()  # indexes into the transcript's tokens, the worst first
    expected: int | None = None  # the token that the model draws at the first of them


class Verdict(Struct, frozen=True, kw_only=True):
    outcome: Outcome
    tokens: int = 0  # how many gave evidence
    ratio: float | None = None  # the miner's distance from the reference, in noise floors
    findings: tuple[Finding, ...] = ()
    # A suspect that fails even the wide limits, which are set for prompts chosen to frame a miner.
    flagrant: bool = False
    # A caller's job passed where a probe would have failed. No evidence, but worth some probes.
    doubtful: bool = False
    screened: bool = False  # one pass cleared it, and its ratio is against a forecast floor
    note: str = ""  # why it is void, or why a flag was set aside
    # Equal for transcripts that are repeats of one prompt, which count once towards a strike.
    prompt_key: str = ""
