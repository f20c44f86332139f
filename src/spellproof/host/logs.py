"""Logs, one event to a line, in which a peer's text cannot act as anything but text."""

import json
import logging
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

LogFormat = Literal["text", "json"]

_STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime"}


def printable(text: str) -> str:
    """`text` with line breaks, terminal escapes and direction overrides spelled out."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


class _Formatter(logging.Formatter):
    """Fields passed as `extra` become keys in JSON, and `key=value` in text."""

    def __init__(self, program: str, form: LogFormat) -> None:
        super().__init__()
        self._program = program
        self._form = form

    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        level = record.levelname.lower()
        fields = {key: value for key, value in vars(record).items() if key not in _STANDARD_FIELDS}
        trace = self.formatException(record.exc_info) if record.exc_info else ""
        if self._form == "json":
            event = {"time": time, "level": level, "program": self._program}
            event |= {"message": record.getMessage()} | fields | ({"trace": trace} if trace else {})
            return json.dumps(event, default=str)
        pairs = "".join(f" {key}={value}" for key, value in fields.items())
        head = f"{time} {level:<7} {self._program}: {record.getMessage()}{pairs}"
        return "\n    ".join(map(printable, (head, *trace.splitlines())))


def start_logging(program: str, form: LogFormat = "text", file: Path | None = None) -> None:
    handler = logging.FileHandler(file, encoding="utf-8") if file else logging.StreamHandler()
    handler.setFormatter(_Formatter(program, form))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("spellproof").setLevel(logging.INFO)
