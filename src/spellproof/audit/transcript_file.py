"""Reads transcripts from a JSON Lines file, plain or compressed."""

import gzip
import itertools
import zlib
from collections.abc import Iterator
from pathlib import Path

import msgspec

from spellproof.audit.form import malformation
from spellproof.protocol.faults import SetupError
from spellproof.protocol.release import Release
from spellproof.protocol.transcript import Transcript

# A token with its evidence takes about 600 characters, or 1,000 if spaced out generously.
_LINE_CHARS_PER_TOKEN = 2000


def read_transcripts(path: Path, release: Release) -> Iterator[tuple[int, Transcript]]:
    """Each well-formed transcript, after its line number. A bad line is a `SetupError`."""
    count = 0
    for number, line in _lines(path, _LINE_CHARS_PER_TOKEN * release.context_length):
        try:
            transcript = msgspec.convert(_without_nulls(line), Transcript, str_keys=True)
        except (msgspec.DecodeError, RecursionError) as error:
            hint = "" if line.lstrip().startswith('{"') else "; expected one JSON object a line"
            raise SetupError(f"{path}, line {number}: {error}{hint}") from None
        if fault := malformation(transcript, release):
            raise SetupError(f"{path}, line {number}: {fault}")
        count += 1
        yield number, transcript
    if not count:
        raise SetupError(f"{path} holds no transcript")


def _without_nulls(line: str) -> object:
    """As in a request, a setting that is null was not given."""
    fields = msgspec.json.decode(line)
    if isinstance(fields, dict) and isinstance(sampling := fields.get("sampling"), dict):
        fields["sampling"] = {name: value for name, value in sampling.items() if value is not None}
    return fields


def _lines(path: Path, longest: int) -> Iterator[tuple[int, str]]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            for number in itertools.count(1):
                if not (line := file.readline(longest)):
                    return
                if len(line) == longest:
                    raise SetupError(f"{path}, line {number}: longer than any transcript can be")
                if line.strip():
                    yield number, line
    except UnicodeDecodeError:
        raise SetupError(
            f"{path} is not UTF-8 text; save it as UTF-8, or name it .gz if it is compressed"
        ) from None
    except (OSError, EOFError, zlib.error) as error:
        raise SetupError(f"cannot read {path}: {getattr(error, 'strerror', 0) or error}") from None
