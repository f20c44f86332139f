"""Parts an assistant's turn into reasoning, the answer and tool calls, as its text arrives."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from spellproof.protocol.job import Token
from spellproof.protocol.lark import Thinking
from spellproof.protocol.transcript import Finish
from spellproof.validator.text.assembler import Assembler, TextRules
from spellproof.validator.text.calls import CallReader, Progress
from spellproof.validator.text.formats import CallFormat
from spellproof.validator.text.holdback import HoldBack, Markers
from spellproof.validator.text.tools import Tool

# A call is kept back until it is known to be well formed, or for this many characters, after which
# its arguments stream. Most calls are shorter, and a long one is a file that someone is watching.
HELD_CALL_CHARS = 256

_NO_MARKERS = Markers(())


@dataclass(frozen=True)
class TurnRules:
    thinking: Thinking
    tags: tuple[str, str]  # around reasoning
    calls: CallFormat | None  # none if no tool may be called
    tools: Mapping[str, Tool]
    parallel: bool

    @cached_property
    def thought_ends(self) -> Markers:
        return Markers([self.tags[1], f"\n{self.tags[1]}"])


class CallPiece(NamedTuple):
    number: int
    name: str  # in a call's first piece only
    arguments: str


class Turn(Assembler):
    """`feed` gives the answer, to which alone stops apply. The other parts gather for `take`.

    Each state is a method that reads some text and gives back what is left for the next.
    """

    def __init__(self, rules: TextRules, turn: TurnRules, *, strip_space: bool = False) -> None:
        super().__init__(replace(rules, stops=_NO_MARKERS), strip_space=strip_space)
        self.reasoning_tokens = 0  # from the reply's first, through the closing tag
        self.calls = 0
        self._cut_short = False
        self._turn = turn
        self._stops = HoldBack(rules.stops)
        self._thought_end = HoldBack(turn.thought_ends)
        self._opener = HoldBack(turn.calls.openers if turn.calls else _NO_MARKERS)
        self._state: Callable[[str], str] = self._before_thought
        if turn.thinking is Thinking.NO:
            self._state = self._before_answer
        self._undecided = ""  # what the present state cannot place yet
        self._after_tag = False  # line breaks here only set the text off from a tag
        self._reader: CallReader | None = None
        self._announced = False  # the reader's call has been passed on
        self._answer = ""
        self._reasoning = ""
        self._pieces: list[CallPiece] = []

    @property
    def finish_reason(self) -> str | None:
        called = self.finish == "stop" and self.calls and not self._reader
        return "tool_calls" if called else self.finish

    @property
    def cut_short(self) -> bool:
        return self._cut_short

    def feed(self, tokens: Sequence[Token], finish: Finish | None = None) -> str:
        if self.finish:
            return ""
        super().feed(tokens, finish)
        if finish and not self.cut_short:
            self._end(finish)
        answer, self._answer = self._answer, ""
        return answer

    def skim(self, tokens: Sequence[Token]) -> str:
        return ""

    def take(self) -> tuple[str, list[CallPiece]]:
        """The reasoning and the pieces of calls since the last time."""
        taken = self._reasoning, self._pieces
        self._reasoning, self._pieces = "", []
        return taken

    def _read(self, spelling: bytes, final: bool) -> str:
        self._place(super()._read(spelling, final))
        if self._state == self._in_thought:
            self.reasoning_tokens = self.tokens
        return ""

    def _place(self, text: str) -> None:
        while text and not self.cut_short:
            if self._after_tag:
                text = text.lstrip("\n")
                self._after_tag = not text
            text = self._state(text)

    def _before_thought(self, text: str) -> str:
        text, self._undecided = self._undecided + text, ""
        opening, start = self._turn.tags[0], text.lstrip()
        if start.startswith(opening):
            self._state, self._after_tag = self._in_thought, True
            return start.removeprefix(opening)
        if opening.startswith(start):
            self._undecided = text
            return ""
        return self._no_opening_tag(text)

    def _no_opening_tag(self, text: str) -> str:
        self._after_tag = self._turn.thinking is Thinking.YES
        self._state = self._in_thought if self._after_tag else self._before_answer
        return text

    def _in_thought(self, text: str) -> str:
        self.reasoning_tokens = self.tokens
        clear, ended, rest = self._thought_end.feed(text)
        self._reasoning += clear
        if ended:
            self._state, self._after_tag = self._before_answer, True
        return rest

    def _before_answer(self, text: str) -> str:
        self._state = self._in_answer
        if (calls := self._turn.calls) and not calls.opener:
            self._open_call(calls, "")
        return text

    def _in_answer(self, text: str) -> str:
        clear, opener, rest = self._opener.feed(text)
        self._say(clear)
        if opener and self._turn.calls:
            self._open_call(self._turn.calls, opener)
        return rest

    def _open_call(self, calls: CallFormat, opener: str) -> None:
        self._reader, self._announced = calls.reader(self._turn.tools), False
        self._state, self._undecided = self._in_call, opener

    def _in_call(self, text: str) -> str:
        assert self._reader
        reader, rest = self._reader, self._reader.feed(text)
        if not self._announced:
            self._undecided += text
        is_long = reader.name and len(self._undecided) > HELD_CALL_CHARS
        if reader.progress is Progress.COMPLETE or (is_long and reader.progress is Progress.OPEN):
            self._announce(reader)
        if self._announced:
            self._pass_arguments(reader)
        if reader.progress is Progress.OPEN:
            return ""
        self._reader, self._state = None, self._after_call if self._announced else self._in_answer
        self._say(self._undecided.removesuffix(rest))
        self._undecided = ""
        if self._announced and not self._turn.parallel:
            self.finish, self._cut_short = "stop", True
        return rest

    def _announce(self, reader: CallReader) -> None:
        if not self._announced:
            self._answer += self._stops.flush()
            self._pieces.append(CallPiece(self.calls, reader.name, ""))
            self._announced, self._undecided, self.calls = True, "", self.calls + 1

    def _pass_arguments(self, reader: CallReader) -> None:
        if arguments := "".join(reader.arguments):
            self._pieces.append(CallPiece(self.calls - 1, "", arguments))
        reader.arguments.clear()

    def _after_call(self, text: str) -> str:
        """White space and the closing marker are no part of the answer."""
        assert self._turn.calls
        closer = self._turn.calls.closer
        text, self._undecided = (self._undecided + text).lstrip(), ""
        if text.startswith(closer):
            return text.removeprefix(closer)
        if closer.startswith(text):
            self._undecided = text
            return ""
        self._state = self._before_answer
        return text

    def _say(self, text: str) -> None:
        clear, stop, _ = self._stops.feed(text)
        self._answer += clear + stop * self._rules.include_stop
        if stop:
            self.finish, self.stop_reason, self._cut_short = "stop", stop, True

    def _end(self, finish: Finish) -> None:
        """No more text will come. A call that the limit cut off is passed on as far as it got."""
        if self._state == self._before_thought:
            text, self._undecided = self._undecided, ""
            self._place(self._no_opening_tag(text))
        self._reasoning += self._thought_end.flush()
        if self._reader and self._reader.name and finish == "length":
            self._announce(self._reader)
            self._pass_arguments(self._reader)
        if not self._announced:
            self._reader = None
        if self._state != self._after_call and not self.cut_short:
            self._say(self._undecided + self._opener.flush())
        self._answer += self._stops.flush()
