"""From a caller's messages or text to prompt ids.

Only the chat template can write a control token. In the tokenizer that we use, each one is renamed
to a secret alias, so no text reaches its id, whatever a normaliser or a merge makes of that text.
The spellings that the template wrote are then swapped for their aliases.
"""

import contextlib
import json
import os
import re
import secrets
from pathlib import Path
from typing import Any, Self

from tokenizers import Tokenizer

from spellproof.host.checkpoint import Checkpoint
from spellproof.protocol.faults import CallerError
from spellproof.protocol.release import Release
from spellproof.validator.text.dialect import Dialect
from spellproof.validator.text.overrides import Reasoning, ToolFormat
from spellproof.validator.text.template import ChatTemplate, Message

# Prose takes about four bytes a token. Text beyond this many bytes per position of the context is
# counted piece by piece first, so that refusing it costs no more than a prompt that fits.
_PLAUSIBLE_BYTES_PER_TOKEN = 6
_PIECE_CHARS = 16_384
# Far more tokens than cutting a word in two can add.
_TOKENS_PER_CUT = 32

# Lone surrogates stand in for a caller's characters, as no valid text holds one.
_FIRST_STAND_IN = 0xD800

_SAMPLE_CHAT = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]

# Each call has one text, and waking the tokenizer's own threads costs more than a short one does.
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


class Prompter:
    """Safe to call from several threads. Tokenizing releases the interpreter's lock."""

    def __init__(
        self,
        tokenizer: dict[str, Any],
        template: ChatTemplate | None,
        context_length: int,
        dialect: Dialect | None = None,
    ) -> None:
        """`tokenizer` is the content of a tokenizer.json, and is consumed."""
        self.template = template
        self.dialect = dialect or Dialect()
        self._context_length = context_length
        controls = sorted(_control_spellings(tokenizer, template), key=len, reverse=True)
        secret = secrets.token_hex(12)
        self._aliases = {name: f"<{secret}:{index}>" for index, name in enumerate(controls)}
        self._tokenizer = _with_aliases(tokenizer, self._aliases)
        self._control = re.compile("|".join(map(re.escape, controls)) or "(?!)")
        openers = {spelling.lstrip()[:1] or spelling[0] for spelling in controls}
        self._stand_ins = {char: chr(_FIRST_STAND_IN + i) for i, char in enumerate(openers)}

    @classmethod
    def load(
        cls,
        checkpoint: Checkpoint,
        release: Release,
        template: Path | None = None,
        tool_format: ToolFormat = "auto",
        reasoning: Reasoning = "auto",
    ) -> Self:
        """`template` is a Jinja file to use in place of the model's own chat template."""
        tokenizer = checkpoint.json("tokenizer.json", required=True)
        tokenizer |= _llama_spacing(tokenizer, checkpoint.json("tokenizer_config.json"))
        chat, tags = ChatTemplate.load(checkpoint, template), release.grammar.reasoning_tags
        dialect = Dialect.of(chat, tags, tool_format, reasoning) if chat else None
        return cls(tokenizer, chat, release.context_length, dialect)

    @property
    def has_template(self) -> bool:
        return self.template is not None

    def chat(self, messages: list[Message], variables: dict[str, Any] | None = None) -> list[int]:
        """Raises `CallerError` if the template refuses them, or they are far beyond the context."""
        if self.template is None:
            raise CallerError(
                "This model has no chat template. Use /v1/completions.",
                code="unsupported_value",
                param="messages",
            )
        # With no character that opens a control token, a caller cannot spell one, not even in
        # parts that the template joins.
        disarmed = self._disarm([messages, variables])
        text = self.template.render(*disarmed)
        if disarmed != [messages, variables]:
            # Templates read their input, for `</think>` say, so the true text is used if harmless.
            verbatim = self.template.render(messages, variables)
            if self._control.findall(verbatim) == self._control.findall(text):
                text = verbatim
        text = self._control.sub(lambda match: self._aliases[match[0]], text)
        for char, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, char)
        return self._encode(text, "messages", framed=False)

    def text(self, text: str) -> list[int]:
        """The ids of plain text, within what the tokenizer puts around any input, such as BOS."""
        return self._encode(text, "prompt", framed=True)

    def _disarm(self, value: Any) -> Any:
        if isinstance(value, str):
            for char, stand_in in self._stand_ins.items():
                value = value.replace(char, stand_in)
        elif isinstance(value, list):
            return [self._disarm(item) for item in value]
        elif isinstance(value, dict):
            return {self._disarm(key): self._disarm(item) for key, item in value.items()}
        return value

    def _encode(self, text: str, param: str, *, framed: bool) -> list[int]:
        if len(text.encode()) > _PLAUSIBLE_BYTES_PER_TOKEN * self._context_length:
            at_least = 0
            for start in range(0, len(text), _PIECE_CHARS):
                piece = text[start : start + _PIECE_CHARS]
                at_least += len(self._ids(piece, framed=False)) - _TOKENS_PER_CUT
                if at_least > self._context_length:
                    raise context_exceeded(self._context_length, f"more than {at_least}", param)
        return self._ids(text, framed=framed)

    def _ids(self, text: str, *, framed: bool) -> list[int]:
        # Unlike `encode`, the batch form lets other threads run, and computes no offsets.
        [encoding] = self._tokenizer.encode_batch_fast([text], add_special_tokens=framed)
        ids: list[int] = encoding.ids
        return ids


def context_exceeded(context_length: int, tokens: int | str, param: str) -> CallerError:
    """Agents shorten a chat on seeing the code, "maximum context length is" or, as LangChain does,
    "prompt is too long"."""
    return CallerError(
        f"This model's maximum context length is {context_length} tokens, reply included. "
        f"The prompt is too long: it has {tokens} tokens.",
        code="context_length_exceeded",
        param=param,
    )


def _llama_spacing(tokenizer: dict[str, Any], config: dict[str, Any]) -> dict[str, Any]:
    """Older Llama files put a space after every control token. Transformers overrides that from
    the config, so the model was tuned on what the config says."""
    steps = (tokenizer.get("normalizer") or {}).get("normalizers", [])
    is_llama = str(config.get("tokenizer_class")).startswith("LlamaTokenizer")
    if not (is_llama and any(step["type"] == "Prepend" for step in steps)):
        return {}
    scheme = "always" if config.get("legacy") else "first"
    if config.get("add_prefix_space") is False:
        scheme = "never"
    metaspace = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    return {"normalizer": None, "pre_tokenizer": metaspace}


def _control_spellings(tokenizer: dict[str, Any], template: ChatTemplate | None) -> set[str]:
    """The special tokens, and any other added token with which the template frames a turn."""
    framing = ""
    if template:
        with contextlib.suppress(CallerError):
            framing = template.render(_SAMPLE_CHAT)
    return {
        token["content"]
        for token in tokenizer["added_tokens"]
        if token["special"] or (token["content"] in framing and _is_marker(token["content"]))
    }


def _is_marker(spelling: str) -> bool:
    """Some tokenizers also add runs of white space and plain words."""
    return bool(spelling.strip()) and not spelling.strip().isalnum()


def _with_aliases(tokenizer: dict[str, Any], aliases: dict[str, str]) -> Tokenizer:
    for token in tokenizer["added_tokens"]:
        token["content"] = aliases.get(token["content"], token["content"])
    model = tokenizer["model"]
    if isinstance(vocab := model["vocab"], list):  # Unigram
        model["vocab"] = [[aliases.get(piece, piece), score] for piece, score in vocab]
    else:
        vocab |= {alias: vocab.pop(name) for name, alias in aliases.items() if name in vocab}
        pairs = (pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"])
        model["merges"] = [(a, b) for a, b in pairs if aliases.keys().isdisjoint((a, b, a + b))]
        model["unk_token"] = aliases.get(model.get("unk_token"), model.get("unk_token"))
    return Tokenizer.from_str(json.dumps(tokenizer | {"truncation": None, "padding": None}))
