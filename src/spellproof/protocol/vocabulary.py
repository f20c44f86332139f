"""The bytes that each token id spells.

They are read from the tokenizer's description, never from its decoded text, in which part of a
character has already become U+FFFD.
"""

import json
import re
from dataclasses import dataclass, field
from typing import Any, Self

from spellproof.protocol.faults import SetupError

# Byte-level BPE writes each printable byte as itself, and the others from U+0100 on, in order.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_ALPHABET = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}

_FALLBACK_PIECE = re.compile(r"<0x([0-9A-Fa-f]{2})>")


@dataclass(frozen=True)
class Vocabulary:
    spellings: list[bytes]  # by id, for the whole width of the logits; padding spells nothing
    control_ids: frozenset[int]  # they steer the model, and are no part of its text
    dummy_prefix: bool = False  # the tokenizer starts a text with a space that is no part of it
    tokenizer_json: str = field(default="", repr=False, compare=False)  # which grammars need

    @classmethod
    def from_tokenizer(cls, tokenizer_json: str, size: int) -> Self:
        """Raises `SetupError` unless each token has bytes that do not depend on its neighbours."""
        try:
            return cls._read(tokenizer_json, size)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise _unmappable(f"it is not a valid tokenizer.json ({error!r})") from None

    @classmethod
    def _read(cls, tokenizer_json: str, size: int) -> Self:
        tokenizer = json.loads(tokenizer_json)
        decoder = _Decoder.of(tokenizer)
        vocab = tokenizer["model"]["vocab"]
        if isinstance(vocab, list):  # Unigram
            pieces = {token_id: piece for token_id, (piece, _) in enumerate(vocab)}
        else:
            pieces = {token_id: piece for piece, token_id in vocab.items()}
        added = {token["id"]: token for token in tokenizer.get("added_tokens", [])}
        if (last := max(pieces.keys() - added.keys(), default=0)) >= size:
            raise _unmappable(f"it has the id {last}, and the model has only {size} logits")

        def spell(token_id: int) -> bytes:
            piece = pieces.get(token_id, "")
            if token_id in added and added[token_id]["content"] != piece:
                return decoder.spell_text(added[token_id]["content"])
            return decoder.spell_piece(piece)

        return cls(
            [spell(token_id) for token_id in range(size)],
            frozenset(i for i, token in added.items() if token["special"] and i < size),
            decoder.dummy_prefix,
            tokenizer_json,
        )


@dataclass
class _Decoder:
    """What a tokenizer's decoder does to one token."""

    byte_level: bool = False
    byte_fallback: bool = False
    dummy_prefix: bool = False
    replacements: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, tokenizer: dict[str, Any]) -> Self:
        model, outer = tokenizer["model"], tokenizer.get("decoder")
        if not outer:
            raise _unmappable("it has no decoder")
        if model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
            raise _unmappable("it marks the ends of words, and keeps no white space")
        if isinstance(model["vocab"], dict) and "merges" not in model:
            raise _unmappable("it is neither BPE nor Unigram")
        decoder = cls(byte_fallback=bool(model.get("byte_fallback")))
        fused = False
        for step in outer.get("decoders", [outer]):
            match step:
                case {"type": "ByteLevel"} if not fused:
                    decoder.byte_level = fused = True
                case {"type": "ByteFallback"} if not fused:
                    decoder.byte_fallback = True
                case {"type": "Metaspace", "replacement": mark} if not fused:
                    decoder.replacements[mark] = " "
                    scheme = "always" if step.get("add_prefix_space", True) else "never"
                    decoder.dummy_prefix = step.get("prepend_scheme", scheme) != "never"
                case {"type": "Replace", "pattern": {"String": old}, "content": new} if not fused:
                    decoder.replacements[old] = new
                case {"type": "Fuse"}:
                    fused = True
                case {"type": "Strip", "content": " ", "start": 0 | 1 as start, "stop": 0} if fused:
                    decoder.dummy_prefix |= bool(start)
                case _:
                    raise _unmappable(
                        f"its decoder has a {step['type']} step that we cannot follow"
                    )
        return decoder

    def spell_piece(self, piece: str) -> bytes:
        if self.byte_level:
            try:
                return bytes([_ALPHABET[char] for char in piece])
            except KeyError:  # an added token that the model's own list repeats
                return self.spell_text(piece)
        if self.byte_fallback and (byte := _FALLBACK_PIECE.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        return self.spell_text(piece)

    def spell_text(self, text: str) -> bytes:
        for old, new in self.replacements.items():
            text = text.replace(old, new)
        return text.encode()


def _unmappable(reason: str) -> SetupError:
    return SetupError(
        f"the bytes of this tokenizer's tokens cannot be known, as {reason}. "
        "Byte-level BPE and SentencePiece tokenizers are supported"
    )
