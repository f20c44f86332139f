"""Logprobs in the shapes of both endpoints, from the evidence that the audit checks.

Entries are encoded as their tokens arrive, so that no long reply is ever encoded in one go.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import lru_cache
from json.encoder import encode_basestring_ascii as quote
from typing import Any

import msgspec

from spellproof.protocol import evidence
from spellproof.protocol.job import Token
from spellproof.validator.api.model import ServedModel
from spellproof.validator.text.assembler import Assembler, TextRules
from spellproof.validator.text.holdback import Markers

# Enough for the tokens that nearly all text is made of, in a few megabytes.
_CACHED_SPELLINGS = 2**15

_Scored = tuple[bytes, str]  # a spelling, and its logprob as JSON

_NO_STOPS = TextRules(frozenset(), Markers(()))


class Logprobs(ABC):
    """One choice's entries. Tokens that are no part of the text have none."""

    def __init__(self, model: ServedModel, top: int, strip_space: bool) -> None:
        self._model = model
        self._top = top
        self.entries: list[Any] = []

    def add(self, tokens: Iterable[Token]) -> None:
        spellings = self._model.vocabulary.spellings
        for token in tokens:
            if token.id not in self._model.silent_ids:
                [(logprob, ids, values)] = evidence.unpack(token.evidence).tolist()
                best = (-values).argsort(kind="stable")[: self._top]
                # Python takes ten times as long to print a float.
                numbers = msgspec.json.encode([logprob, *values[best].tolist()])
                own, *others = numbers[1:-1].decode().split(",")
                top = zip([spellings[i] for i in ids[best].tolist()], others, strict=True)
                self.entries.append(self._entry(token, own, top))

    def take(self) -> str:
        """The JSON of the entries that were added since the last call."""
        entries, self.entries = self.entries, []
        return self._join(entries)

    @abstractmethod
    def _entry(self, token: Token, logprob: str, top: Iterable[_Scored]) -> object: ...

    @abstractmethod
    def _join(self, entries: list[Any]) -> str: ...


class ChatLogprobs(Logprobs):
    def _entry(self, token: Token, logprob: str, top: Iterable[_Scored]) -> str:
        others = ",".join([f"{_entry_head(spelling)}{value}}}" for spelling, value in top])
        return f'{_entry_head(token.spelling)}{logprob},"top_logprobs":[{others}]}}'

    def _join(self, entries: list[str]) -> str:
        return f'{{"content":[{",".join(entries)}],"refusal":null}}'


class CompletionLogprobs(Logprobs):
    _COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")

    def __init__(self, model: ServedModel, top: int, strip_space: bool) -> None:
        super().__init__(model, top, strip_space)
        self._uncut_text = Assembler(_NO_STOPS, strip_space=strip_space)
        self._offset = 0

    def _entry(self, token: Token, logprob: str, top: Iterable[_Scored]) -> tuple[str, ...]:
        best: dict[bytes, str] = {}
        for spelling, value in (*top, (token.spelling, logprob)):
            best.setdefault(spelling, value)  # two ids can spell the same bytes
        others = ",".join([f"{_legacy_name(spelling)}:{value}" for spelling, value in best.items()])
        offset = self._offset
        self._offset += len(self._uncut_text.feed([token]))
        return _legacy_name(token.spelling), logprob, f"{{{others}}}", str(offset)

    def _join(self, entries: list[tuple[str, ...]]) -> str:
        columns = (
            f'"{name}":[{",".join(entry[column] for entry in entries)}]'
            for column, name in enumerate(self._COLUMNS)
        )
        return f"{{{','.join(columns)}}}"


@lru_cache(_CACHED_SPELLINGS)
def _entry_head(spelling: bytes) -> str:
    name = quote(spelling.decode(errors="backslashreplace"))
    return f'{{"token":{name},"bytes":[{",".join(map(str, spelling))}],"logprob":'


@lru_cache(_CACHED_SPELLINGS)
def _legacy_name(spelling: bytes) -> str:
    """This shape has no field for bytes, so OpenAI spells out a token that is not text."""
    try:
        return quote(spelling.decode())
    except UnicodeDecodeError:
        return quote("bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling))
