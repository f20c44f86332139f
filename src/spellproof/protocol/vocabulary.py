"""The bytes that each token id spells."""

import json
from dataclasses import dataclass
from typing import Self

from spellproof.protocol.faults import SetupError


@dataclass(frozen=True)
class Vocabulary:
    spellings: list[bytes]  # by id, for the whole width of the logits
    control_ids: frozenset[int]  # they steer the model, and are no part of its text

    @classmethod
    def from_tokenizer(cls, tokenizer_json: str, size: int) -> Self:
        tokenizer = json.loads(tokenizer_json)
        if (tokenizer.get("decoder") or {}).get("type") != "ByteLevel":
            raise SetupError("the bytes of this tokenizer's tokens cannot be known")
        shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
        hidden = [byte for byte in range(256) if byte not in shown]
        alphabet = {chr(byte): byte for byte in shown}
        alphabet |= {chr(256 + index): byte for index, byte in enumerate(hidden)}
        added = {token["id"]: token for token in tokenizer["added_tokens"]}
        spellings = [b""] * size
        for piece, token_id in tokenizer["model"]["vocab"].items():
            if token_id not in added:
                spellings[token_id] = bytes(alphabet[char] for char in piece)
        for token_id, token in added.items():
            spellings[token_id] = token["content"].encode()
        return cls(spellings, frozenset(i for i, token in added.items() if token["special"]))
