"""The one path from verified tokens to a caller's text.

However the tokens are grouped, the pieces join to `bytes.decode("utf-8", "replace")` of their
spellings, cut at the stop. A reply that is not streamed is those same pieces, joined.
"""

from codecs import utf_8_decode
from collections.abc import Sequence
from dataclasses import dataclass

from spellproof.protocol.job import Token
from spellproof.protocol.transcript import Finish
from spellproof.validator.text.holdback import HoldBack, Markers


@dataclass(frozen=True, slots=True)
class TextRules:
    """What the choices of one request share."""

    silent_ids: frozenset[int]  # control and end-of-turn tokens, which are no part of the text
    stops: Markers
    stop_ids: frozenset[int] = frozenset()  # the caller's own
    include_stop: bool = False


class Assembler:
    """One choice's text. Only a `finish` releases what is held, so a failure never does."""

    __slots__ = (
        "_holdback", "_is_level", "_partial", "_rules", "_strip", "finish", "stop_reason", "tokens",
    )  # fmt: skip

    def __init__(self, rules: TextRules, *, strip_space: bool = False) -> None:
        """`strip_space` drops one leading space, which is a SentencePiece dummy prefix."""
        self._rules = rules
        self._strip = strip_space
        self._partial = b""  # the start of a character: three bytes at most
        self._holdback = HoldBack(rules.stops)
        self._is_level = False  # whether it is under way, and holds nothing back
        self.tokens = 0  # up to the one that completed a stop string
        self.finish: Finish | None = None
        self.stop_reason: str | int | None = None  # the caller's stop string or id, if one fired

    @property
    def finish_reason(self) -> str | None:
        return self.finish

    @property
    def cut_short(self) -> bool:
        """Whether it ended before the model did, so that the miner must be stopped."""
        return isinstance(self.stop_reason, str)

    def feed(self, tokens: Sequence[Token], finish: Finish | None = None) -> str:
        """The text that these tokens make certain. Once finished, it reads no more of them."""
        if self.finish:
            return ""
        rules, self._is_level = self._rules, False
        text = ""
        for token in tokens:
            token_id = token.id
            self.tokens += 1
            if token_id in rules.stop_ids:
                self.stop_reason = token_id
                if not rules.include_stop:
                    continue
            if token_id not in rules.silent_ids:
                text += self._read(token.spelling, False)
                if self.finish:
                    return text
        if finish:
            text += self._read(b"", True) + self._holdback.flush()
            self.finish = self.finish or finish
        self._is_level = not (finish or self._strip or self._partial or self._holdback.held)
        return text

    def skim(self, tokens: Sequence[Token]) -> str:
        """A short cut for most tokens: those whose text is just their spelling. Given any other,
        it reads none and gives no text, and they are for `feed`."""
        if not self._is_level:
            return ""
        rules, text = self._rules, ""
        for token in tokens:
            if token.id in rules.silent_ids or token.id in rules.stop_ids:
                return ""
            try:
                text += token.spelling.decode()
            except UnicodeDecodeError:
                return ""
        if not (text and rules.stops.openers.isdisjoint(text)):
            return ""
        self.tokens += len(tokens)
        return text

    def _read(self, spelling: bytes, final: bool) -> str:
        if self._strip and spelling:
            self._strip = False
            spelling = spelling.removeprefix(b" ")
        # The standard library's incremental decoder, less its two Python frames a token.
        pending = self._partial + spelling
        decoded, used = utf_8_decode(pending, "replace", final)
        self._partial = pending[used:]
        clear, stop, _ = self._holdback.feed(decoded)
        if not stop:
            return clear
        self.finish, self.stop_reason = "stop", stop
        return clear + stop if self._rules.include_stop else clear
