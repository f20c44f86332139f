"""A transcript's tokens, as an operator needs to see them."""

import codecs
from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from msgspec import Struct

from spellproof.protocol.vocabulary import Vocabulary

# About a line of text, and more than any character or usual stop string takes.
TOKENS_AROUND = 16


class Spelled(Struct, frozen=True):
    id: int
    hex: str | None  # its bytes; none if the release's vocabulary is not at hand


class Around(Struct, frozen=True, kw_only=True):
    """Where a stream broke."""

    position: int  # how many tokens came before the fault
    before: list[Spelled]  # the last of them
    sent: Spelled | None = None  # a misspelled token, with the bytes that the miner gave it
    true: Spelled | None = None  # and with the vocabulary's


class Span(NamedTuple):
    """The fewest tokens that end on a whole character."""

    ids: list[int]
    text: str
    marks: set[str]


def spelled(token_id: int, vocabulary: Vocabulary | None) -> Spelled:
    if vocabulary is None or token_id >= len(vocabulary.spellings):
        return Spelled(token_id, None)
    return Spelled(token_id, vocabulary.spellings[token_id].hex())


def around(
    token_ids: Sequence[int], misspelled: tuple[int, bytes] | None, vocabulary: Vocabulary | None
) -> Around:
    return Around(
        position=len(token_ids),
        before=[spelled(each, vocabulary) for each in token_ids[-TOKENS_AROUND:]],
        sent=Spelled(misspelled[0], misspelled[1].hex()) if misspelled else None,
        true=spelled(misspelled[0], vocabulary) if misspelled else None,
    )


def spans(
    token_ids: Sequence[int],
    vocabulary: Vocabulary | None,
    marks: Mapping[int, Set[str]] | None = None,
) -> list[Span]:
    """`marks` is by index into `token_ids`. Without a vocabulary, ids stand for the text."""
    decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
    found, start, text = [], 0, ""
    for end, token_id in enumerate(token_ids, 1):
        spelling = vocabulary.spellings[token_id] if vocabulary else f" {token_id}".encode()
        text += decoder.decode(spelling, final=end == len(token_ids))
        if not decoder.getstate()[0]:
            theirs = {mark for index in range(start, end) for mark in (marks or {}).get(index, ())}
            found.append(Span(list(token_ids[start:end]), text, theirs))
            start, text = end, ""
    return found
