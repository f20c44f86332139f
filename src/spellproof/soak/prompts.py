"""The operator's own prompts."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec

from spellproof.host.files import read_text
from spellproof.protocol.faults import SetupError
from spellproof.protocol.sampling import Sampling
from spellproof.validator.api.limits import MAX_CHOICES

Body = dict[str, Any]

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_OPENS_AN_OBJECT = re.compile(r'[\s\[]*\{\s*"')
_NEXT_VALUE = re.compile(r"[^\s,]")


class _Settings(Sampling, frozen=True, kw_only=True):
    """What a line may set. The soak decides the rest, such as whether to stream."""

    top_p: Annotated[float, msgspec.Meta(ge=0, le=1)] = 1.0
    n: Annotated[int, msgspec.Meta(ge=1, le=MAX_CHOICES)] = 1
    stop: str | list[str] = ""
    include_stop_str_in_output: bool = False


_KEPT = [name for name in _Settings.__struct_fields__ if name != "grammar"]  # not a caller's field


def read_prompts(path: Path) -> list[Body]:
    """Each prompt as the body of a chat request."""
    text = read_text(path)
    if "\0" in text:
        raise SetupError(f"{path} is not text, or is UTF-16; save it as UTF-8")
    if path.suffix.lower() in _JSON_SUFFIXES or _OPENS_AN_OBJECT.match(text):
        bodies = [_body(value, place) for value, place in _values(text, path)]
    else:
        bodies = [_body(line.strip(), str(path)) for line in text.split("\n") if line.strip()]
    if not bodies:
        raise SetupError(f"{path} holds no prompt")
    return bodies


def _values(text: str, path: Path) -> Iterator[tuple[object, str]]:
    """JSON values however they are laid out, and the items of a list, each with its place."""
    decoder, line, counted, end = json.JSONDecoder(), 1, 0, 0
    while start := _NEXT_VALUE.search(text, end):
        line, counted = line + text.count("\n", counted, start.start()), start.start()
        place = f"line {line} of {path}"
        try:
            value, end = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            raise SetupError(f"line {error.lineno} of {path} is not JSON: {error.msg}") from None
        except (RecursionError, ValueError):
            raise SetupError(f"{place} nests too deeply, or has too long a number") from None
        if isinstance(value, list) and not _is_conversation(value):
            yield from ((each, f"item {n} in {place}") for n, each in enumerate(value, 1))
        else:
            yield value, place


def _is_conversation(value: object) -> bool:
    if not (value and isinstance(value, list)):
        return False
    return all(isinstance(each, dict) and "role" in each for each in value)


def _body(value: object, place: str) -> Body:
    fields: Body = value if isinstance(value, dict) else {"prompt": value}
    if isinstance(fields.get("body"), dict):  # a line of an OpenAI batch
        fields = fields["body"]
    said = fields.get("messages") or fields.get("prompt")
    if isinstance(said, str) and said.strip():
        said = [{"role": "user", "content": said}]
    if not (isinstance(said, list) and _is_conversation(said)):
        raise SetupError(f'{place} needs "prompt" (text) or "messages" (each with a "role")')
    # A training example ends with its answer, which is here the model's to give.
    messages = said[:-1] if len(said) > 1 and said[-1]["role"] == "assistant" else said
    kept = {key: fields[key] for key in _KEPT if fields.get(key) is not None}
    if limit := fields.get("max_completion_tokens"):
        kept["max_tokens"] = limit
    try:  # not strictly, as spreadsheets write 9 as "9" or 9.0
        read = msgspec.convert({"max_tokens": 1} | kept, _Settings, strict=False, str_keys=True)
    except msgspec.ValidationError as error:
        raise SetupError(f"{place} has a bad setting: {error}") from None
    return {key: getattr(read, key) for key in kept} | {"messages": messages}
