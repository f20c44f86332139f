"""The tokens that a grammar allows next. Engines, the gateway and the audit all ask here.

The rule is vLLM's with its `guidance` back end. The mask is applied before anything else, so a
constrained token's evidence is the log-softmax of the masked logits.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray

from spellproof.protocol.release import Release

# llguidance gives a grammar up when one step is too much work, which depends on the reply so far.
# Engines keep its default limits. A validator takes these tighter ones, so it gives up first, and
# never judges a token on which an honest engine may have.
_STRICT = LLParserLimits(
    initial_lexer_fuel=500_000,  # half the default, like the next
    step_lexer_fuel=100_000,
    max_lexer_states=50_000,  # under 100 MB
    max_grammar_size=100_000,
    # vLLM fails a request on a token that leads to a parser row of over 2,000 items. The mask
    # before that token builds the same row, so this limit is met one step sooner.
    step_max_items=2000,
    verbose_errors=False,
)
_DEFAULT = LLParserLimits(verbose_errors=False)

# An agent sends the same few grammars again and again.
_COMPILED_KEPT = 32


class Cursor:
    """A place in a grammar. One thread at a time; masks are computed with the GIL released."""

    def __init__(self, matcher: LLMatcher, release: Release) -> None:
        self._matcher = matcher
        self._release = release
        self._mask: bytes | None = None

    @property
    def mask(self) -> bytes:
        """A bit for each token that may come next. After a failure, only the end id may."""
        if self._mask is None:
            self._mask = self._matcher.compute_bitmask()
            if self._matcher.is_error():
                self._mask = (1 << self._release.grammar_end_id).to_bytes(len(self._mask), "little")
        return self._mask

    @property
    def failure(self) -> str:
        """Why the grammar has been given up here, if it has. It may quote the grammar."""
        return self._matcher.get_error() if self.mask else ""

    def allows(self, token_id: int) -> bool:
        return bool(self.mask[token_id // 8] >> token_id % 8 & 1)

    def advance(self, token_id: int) -> None:
        # The mask is computed even if nobody reads it, as a step's work depends on earlier ones.
        if not self.failure:
            self._matcher.consume_token(token_id)
            self._mask = None

    def follow(self, token_ids: Iterable[int]) -> list[bytes]:
        """Advance until a token is barred or the grammar is given up. Gives each step's mask."""
        masks: list[bytes] = []
        distinct: dict[bytes, bytes] = {}
        for token_id in token_ids:
            if self.failure or not self.allows(token_id):
                break
            masks.append(distinct.setdefault(self.mask, self.mask))
            self.advance(token_id)
        return masks


class Grammars:
    """The grammars of one release. Safe to share between threads."""

    def __init__(self, tokenizer_json: str, release: Release) -> None:
        self.release = release
        self._tokenizer_json = tokenizer_json

    def load(self) -> LLTokenizer:
        """Takes up to a second at first. Raises `ValueError` if the release can have no masks."""
        return _tokenizer(
            self._tokenizer_json, self.release.vocab_size, self.release.grammar_end_id
        )

    def cursor(self, grammar: str, resumed_ids: Iterable[int] = (), *, strict: bool) -> Cursor:
        """`strict` is for those who judge a reply, and not for those who write one."""
        cursor = Cursor(_compiled(self.load(), grammar, strict).deep_copy(), self.release)
        for token_id in resumed_ids:
            cursor.advance(token_id)
        return cursor

    def special_id(self, text: str) -> int | None:
        """The token that spells `text`, if it is one that a grammar can name only by its id."""
        tokenizer = self.load()
        first, *others = tokenizer.tokenize_str(text, parse_special=True)
        return first if tokenizer.is_special_token(first) and not others else None


def barred(masks: Sequence[bytes], vocab_size: int) -> NDArray[np.bool_]:
    """[masks, vocab]"""
    bits = np.frombuffer(b"".join(masks), np.uint8).reshape(len(masks), -1)
    return np.unpackbits(~bits, axis=1, count=vocab_size, bitorder="little").view(np.bool_)


@lru_cache(8)
def _tokenizer(tokenizer_json: str, vocab_size: int, end_id: int) -> LLTokenizer:
    return LLTokenizer(tokenizer_json, n_vocab=vocab_size, eos_token=end_id)


@lru_cache(_COMPILED_KEPT)
def _compiled(tokenizer: LLTokenizer, grammar: str, strict: bool) -> LLMatcher:
    return LLMatcher(tokenizer, grammar, log_level=0, limits=_STRICT if strict else _DEFAULT)
