"""Readers of one tool call, which get its text in pieces from just after the opening marker."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from enum import Enum, auto

import msgspec

from spellproof.validator.text.holdback import HoldBack, Markers
from spellproof.validator.text.tools import Tool, is_bare_text, kind_of

# No format takes this many characters to name a tool or a parameter.
_LONGEST_HEAD = 256

_STRUCTURE = re.compile(r'["\\{}\[\]<]')
_JSON_HEAD = re.compile(
    r'\s*\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"([^"\\]*)"\s*,'
    r'\s*"(?:arguments|parameters)"\s*:\s*\{'
)
_ARGUMENTS_FIRST = re.compile(r'\s*\{\s*"(?:arguments|parameters)"')

_XML_TAG = re.compile(r"<(?:(function|parameter)=([^<>\n]+)|/function)>")
END_OF_VALUE = "</parameter>"
_VALUE_ENDS = Markers([END_OF_VALUE, f"\n{END_OF_VALUE}"])
# Qwen's template prints earlier arguments as Python does, so its models write these.
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class Progress(Enum):
    OPEN = auto()
    COMPLETE = auto()
    BROKEN = auto()  # it only looked like a call


class CallReader(ABC):
    def __init__(self, tools: Mapping[str, Tool]) -> None:
        self.progress = Progress.OPEN
        self.name = ""  # of an offered tool, once that is known
        self.arguments: list[str] = []  # pieces of JSON, for the owner to take away
        self._tools = tools

    @abstractmethod
    def feed(self, text: str) -> str:
        """Gives back the end of the text so far, if the call has ended or broken before it."""


class _JsonCall(msgspec.Struct):
    name: str
    arguments: msgspec.Raw = msgspec.Raw()
    parameters: msgspec.Raw = msgspec.Raw()


class JsonReader(CallReader):
    """`{"name": …, "arguments": {…}}`. The arguments are the model's own characters."""

    def __init__(self, tools: Mapping[str, Tool], *, needs_arguments: bool = False) -> None:
        super().__init__(tools)
        self._needs_arguments = needs_arguments
        self._pieces: list[str] = []
        self._head = ""
        self._depth = 0
        self._in_string = False
        self._in_arguments = False
        self._skip = 0  # 1 if the last piece ended in a backslash

    def feed(self, text: str) -> str:
        if not self._depth and text.lstrip()[:1] not in ("", "{"):
            self.progress = Progress.BROKEN
            return text
        start, end, at = 0, len(text), self._skip
        while self.progress is Progress.OPEN and (mark := _STRUCTURE.search(text, at)):
            char, at = mark[0], mark.end()
            if char == '"':
                self._in_string = not self._in_string
            elif self._in_string:
                at += char == "\\"
            elif char in "{[":
                self._depth += 1
                if self._depth == 2 and self._opens_arguments(text[:at]):
                    start = mark.start()
            elif char in "}]":
                self._depth -= 1
                if self._depth == 1 and self._in_arguments:
                    self._in_arguments = False
                    self.arguments.append(text[start:at])
                elif not self._depth:
                    self.progress, end = self._conclude("".join(self._pieces) + text[:at]), at
            else:
                self.progress, end = Progress.BROKEN, mark.start()
        self._skip = max(0, at - len(text))
        self._pieces.append(text)
        if self._in_arguments:
            self.arguments.append(text[start:end])
        if self.progress is Progress.OPEN and len(self._head) <= _LONGEST_HEAD:
            self._head += text
            if len(self._head) > _LONGEST_HEAD and not (
                self.name or _ARGUMENTS_FIRST.match(self._head)
            ):
                self.progress = Progress.BROKEN
        return text[end:]

    def _opens_arguments(self, text: str) -> bool:
        head = not self.name and _JSON_HEAD.fullmatch(self._head + text)
        if head and head[1] in self._tools:
            self.name, self._in_arguments = head[1], True
            return True
        return False

    def _conclude(self, whole: str) -> Progress:
        try:
            call = msgspec.json.decode(whole, type=_JsonCall)
            if self.name:
                return Progress.COMPLETE
            # The keys came in another order, or the arguments are absent or within a string.
            stated = bytes(call.arguments) or bytes(call.parameters)
            arguments = json.loads(stated) if stated.startswith(b'"') else stated.decode() or "{}"
            msgspec.json.decode(arguments, type=dict[str, msgspec.Raw])
        except (ValueError, msgspec.DecodeError, RecursionError):
            return Progress.BROKEN
        if call.name not in self._tools or (self._needs_arguments and not stated):
            return Progress.BROKEN
        self.name, self.arguments = call.name, [arguments]
        return Progress.COMPLETE


class XmlReader(CallReader):
    """`<function=NAME><parameter=KEY>VALUE</parameter>…</function>`. Values are bare text, so the
    tool's schema decides whether `12` is a number."""

    def __init__(self, tools: Mapping[str, Tool]) -> None:
        super().__init__(tools)
        self._tag = ""
        self._separator = ""
        self._value: _Value | None = None

    def feed(self, text: str) -> str:
        while text and self.progress is Progress.OPEN:
            text = self._read_value(self._value, text) if self._value else self._read_tag(text)
        return text

    def _read_tag(self, text: str) -> str:
        text, self._tag = (self._tag + text).lstrip(), ""
        tag = _XML_TAG.match(text)
        if not tag and text[:1] in ("", "<") and ">" not in text and len(text) < _LONGEST_HEAD:
            self._tag = text
            return ""
        if not tag or (tag[1] == "function") == bool(self.name):
            self.progress = Progress.BROKEN
            return text
        if tag[1] == "parameter":
            self._value = _Value(self._tools[self.name], tag[2])
            self.arguments.append(f"{self._separator}{_quote(tag[2])}: {self._value.quote}")
            self._separator = ", "
        elif self.name:
            self.arguments.append("}")
            self.progress = Progress.COMPLETE
        elif tag[2] in self._tools:
            self.name, self.arguments = tag[2], ["{"]
        else:
            self.progress = Progress.BROKEN
        return text[tag.end() :]

    def _read_value(self, value: "_Value", text: str) -> str:
        clear, ended, rest = value.holdback.feed(text)
        self.arguments.append(value.add(clear))
        if ended:
            self.arguments.append(value.end())
            self._value = None
        return rest


class _Value:
    """A string is passed on as it comes. Anything else waits until its type can be told."""

    def __init__(self, tool: Tool, parameter: str) -> None:
        self.holdback = HoldBack(_VALUE_ENDS)
        self._kinds = tool.kinds(parameter)
        if tool.enforced and not is_bare_text(tool.properties.get(parameter)):
            self._kinds = set()  # the grammar has it written as JSON
        self.quote = '"' if self._kinds == {"string"} else ""
        self._pieces: list[str] = []
        self._started = False

    def add(self, text: str) -> str:
        if text and not self._started:
            self._started, text = True, text.removeprefix("\n")
        if self.quote:
            return _quote(text)[1:-1]
        self._pieces.append(text)
        return ""

    def end(self) -> str:
        if self.quote:
            return self.quote
        text = "".join(self._pieces)
        literal = _PYTHON_WORDS.get(text.strip(), text.strip())
        try:
            kind = kind_of(msgspec.json.decode(literal, type=object))
        except (msgspec.DecodeError, RecursionError):
            return _quote(text)
        return literal if not self._kinds or kind in self._kinds - {"string"} else _quote(text)


def _quote(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
