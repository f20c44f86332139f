"""Whether a caller got what the miners signed for.

The text is worked out again from the receipt's token ids, whole and by the plainest means. Nothing
here comes from the gateway's assembler, so the two cannot share a fault.
"""

import codecs
import json
from collections.abc import Iterator
from typing import Literal, NamedTuple

from spellproof.protocol.release import Release
from spellproof.protocol.transcript import Transcript
from spellproof.protocol.vocabulary import Vocabulary
from spellproof.soak.client import Answer, Heard, Receipt
from spellproof.soak.traffic import Request


class Problem(NamedTuple):
    check: Literal["text", "usage"]
    problem: str
    got: object
    expected: object


class Written(NamedTuple):
    """What the model wrote for one choice."""

    text: str
    tokens: int  # up to the one that ended it
    finish: str | None
    token_bytes: list[bytes]
    reasoning: str = ""


class Checker:
    def __init__(self, release: Release, vocabulary: Vocabulary, *, reasons: bool = False) -> None:
        """`reasons` says that a chat's reasoning is delivered apart from its answer."""
        self._reasons = reasons
        self._release = release
        self._vocabulary = vocabulary
        self._silent = vocabulary.control_ids.union(release.end_of_turn_ids)

    def problems(self, request: Request, answer: Answer, receipt: Receipt) -> Iterator[Problem]:
        """Every part of the receipt must still have its transcript."""
        written, prompt_tokens = 0, 0
        for choice in sorted({*range(request.body.get("n", 1)), *answer.choices}):
            parts = [p.transcript for p in receipt.parts if p.choice == choice and p.transcript]
            ids: list[int] = []
            for part in parts:
                if part.resumed_ids != ids:
                    yield Problem("text", "a miner resumed from other ids", part.resumed_ids, ids)
                if part.receipt and not part.is_signed(self._release):
                    yield Problem("text", "a signature does not cover its tokens", part.receipt, "")
                ids, prompt_tokens = part.resumed_ids + part.token_ids, len(part.prompt_ids)
            truth = self.write(request, parts[-1]) if parts else Written("", 0, None, [])
            written += truth.tokens
            yield from _compare(request, answer.choices[choice], truth, whole=answer.whole)
        yield from _count(answer, receipt, prompt_tokens, written)

    def write(self, request: Request, last: Transcript) -> Written:
        body, ids = request.body, last.resumed_ids + last.token_ids
        keep_stop = body.get("include_stop_str_in_output", False)
        unseen = self._silent.union(() if keep_stop else body.get("stop_token_ids", ()))
        pieces = [b"" if each in unseen else self._vocabulary.spellings[each] for each in ids]
        opens_text = request.chat or self._silent.issuperset(last.prompt_ids)
        if self._vocabulary.dummy_prefix and opens_text and any(pieces):
            first = next(index for index, piece in enumerate(pieces) if piece)
            pieces[first] = pieces[first].removeprefix(b" ")

        whole, tokens, finish = (
            b"".join(pieces).decode(errors="replace"),
            len(ids),
            last.finish_reason,
        )
        reasoning, text = "", whole
        if self._reasons and request.chat:
            reasoning, text = self._part(whole, last.prompt_ids)
        stops = [stop] if isinstance(stop := body.get("stop", []), str) else stop
        if found := [(text.find(s) + len(s), text.find(s)) for s in stops if s and s in text]:
            end, start = min(found)  # the first to be complete, and of those the longest
            tokens, finish = _spelling(pieces, len(whole) - len(text) + end), "stop"
            text = text[: end if keep_stop else start]
        seen = [self._vocabulary.spellings[i] for i in ids[:tokens] if i not in self._silent]
        return Written(text, tokens, finish, seen, reasoning)

    def _part(self, text: str, prompt_ids: list[int]) -> tuple[str, str]:
        """The reasoning and the answer, less the line breaks that set them off from the tags."""
        opening, closing = self._release.grammar.reasoning_tags
        prompt = b"".join(self._vocabulary.spellings[each] for each in prompt_ids).rstrip()
        if prompt.endswith(closing.encode()):
            return "", text
        if text.lstrip().startswith(opening):
            text = text.lstrip().removeprefix(opening)
        elif not prompt.endswith(opening.encode()):
            return "", text
        reasoning, closed, answer = text.lstrip("\n").partition(closing)
        return reasoning.removesuffix("\n") if closed else reasoning, answer.lstrip("\n")


def _spelling(pieces: list[bytes], characters: int) -> int:
    """How many of the pieces it takes to be sure of this many characters."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    for count, piece in enumerate(pieces, 1):
        if (characters := characters - len(decoder.decode(piece))) <= 0:
            return count
    return len(pieces)


def _compare(request: Request, heard: Heard, truth: Written, *, whole: bool) -> Iterator[Problem]:
    whole = whole or heard.finish is not None
    if heard.calls:
        yield from _compare_calls(heard, truth.text)
        finish = "tool_calls" if truth.finish == "stop" else truth.finish
        truth = truth._replace(text=heard.text, finish=finish)
    elif request.body.get("tool_choice") == "required" and heard.finish == "stop":
        yield Problem("text", "a forced call was not made", heard.text, "a call")
    for name, got, true in (
        ("text", heard.text, truth.text),
        ("reasoning", heard.reasoning, truth.reasoning),
    ):
        if got != (true if whole else true[: len(got)]):
            yield Problem("text", f"the {name} is not what the tokens spell", got, true)
    if "response_format" in request.body and heard.finish == "stop" and not _is_json(heard.text):
        yield Problem("text", "a constrained reply is not JSON", heard.text, "JSON")
    if whole and (heard.finish is None or heard.finish != truth.finish):
        yield Problem("text", "the finish reason is wrong", heard.finish, truth.finish)
    if heard.after_finish:
        yield Problem("text", "a choice went on after its finish", heard.text, truth.text)
    if request.chat and request.body.get("logprobs"):
        expected = truth.token_bytes if whole else truth.token_bytes[: len(heard.token_bytes)]
        if heard.token_bytes != expected:
            yield Problem("text", "the logprobs hold other bytes", heard.token_bytes, expected)


def _compare_calls(heard: Heard, written: str) -> Iterator[Problem]:
    """In any format, what was delivered is what was written, in order, less the markers. Only
    XML's arguments are not written as JSON."""
    verbatim, rest, characters = "<function=" not in written, written, iter(written)
    if not all(each in characters for each in heard.text):
        yield Problem("text", "the text is not what the tokens spell", heard.text, written)
    for name, arguments in heard.calls:
        _, found, rest = rest.partition(name)
        if not found or (verbatim and arguments not in rest):
            yield Problem("text", "a call is not what the tokens spell", [name, arguments], written)
        if heard.finish == "tool_calls" and not _is_json(arguments):
            yield Problem("text", "a call's arguments are not JSON", arguments, "JSON")


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def _count(answer: Answer, receipt: Receipt, prompt: int, written: int) -> Iterator[Problem]:
    billed = (receipt.prompt_tokens, receipt.completion_tokens)
    if answer.whole:
        counts = {"prompt_tokens": prompt, "completion_tokens": written}
        counts["total_tokens"] = prompt + written
        if {name: (answer.usage or {}).get(name) for name in counts} != counts:
            yield Problem("usage", "the usage is not the count of tokens", answer.usage, counts)
        if billed != (prompt, written):
            yield Problem("usage", "the bill is not the count of tokens", billed, (prompt, written))
        return
    # A caller who leaves pays for tokens that it did not read, which may lie beyond a stop.
    sent = sum(len(part.transcript.token_ids) for part in receipt.parts if part.transcript)
    if billed[0] > prompt or billed[1] > sent:
        yield Problem("usage", "the bill is for more than was written", billed, (prompt, sent))
