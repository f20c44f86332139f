"""The replies of a chat that may hold reasoning and tool calls beside its answer."""

import json
import secrets
from json.encoder import encode_basestring_ascii as quote

from spellproof.validator.api.plan import Plan
from spellproof.validator.api.reply import Endpoint, PlainWriter, ReplyWriter, StreamWriter
from spellproof.validator.text.turn import CallPiece, Turn


def writer_for(endpoint: Endpoint, plan: Plan) -> ReplyWriter:
    if plan.turn:
        return (_StreamTurns if plan.options.stream else _PlainTurns)(endpoint, plan)
    return (StreamWriter if plan.options.stream else PlainWriter)(endpoint, plan)


class _Turns(ReplyWriter):
    def __init__(self, endpoint: Endpoint, plan: Plan) -> None:
        super().__init__(endpoint, plan)
        assert plan.turn
        strip = plan.model.vocabulary.dummy_prefix
        self._turns = [Turn(plan.rules, plan.turn, strip_space=strip) for _ in plan.choices]
        self._assemblers = tuple(self._turns)

    def _usage_details(self) -> str:
        tokens = sum(turn.reasoning_tokens for turn in self._turns)
        return f',"completion_tokens_details":{{"reasoning_tokens":{tokens}}}'


class _PlainTurns(_Turns, PlainWriter):
    def _message(self, choice: int, text: str) -> str:
        reasoning, pieces = self._turns[choice].take()
        arguments: dict[int, list[str]] = {}
        for piece in pieces:
            arguments.setdefault(piece.number, []).append(piece.arguments)
        calls = [_call(each.name, "".join(arguments[each.number])) for each in pieces if each.name]
        content = "null" if calls and not text else quote(text)
        parts = [f'"role":"assistant","content":{content},"refusal":null']
        parts += [_reasoning(reasoning)] if reasoning else []
        parts += [f'"tool_calls":{json.dumps(calls)}'] if calls else []
        return f'"message":{{{",".join(parts)}}}'


class _StreamTurns(_Turns, StreamWriter):
    def _write(self, choice: int, text: str) -> str:
        events = "" if self._opened else self._open()
        turn = self._turns[choice]
        reasoning, pieces = turn.take()
        deltas = [_reasoning(reasoning)] if reasoning else []
        deltas += [f'"content":{quote(text)}'] if text else []
        deltas += [f'"tool_calls":[{json.dumps(_call_delta(piece))}]' for piece in pieces]
        if turn.finish and not (turn.calls or text):
            deltas.append('"content":""')  # so that it is null only beside calls, as when plain
        for delta in deltas or [""] * bool(self._logprobs and self._logprobs[choice].entries):
            events += self._event(choice, f'"delta":{{{delta}}}', logprobs=True)
        return events + super()._write(choice, "")

    def _first_text(self, echo: str) -> str:
        return self._endpoint.first_text % "null"


def _reasoning(text: str) -> str:
    """DeepSeek's clients read the first name, and vLLM's and OpenRouter's the second."""
    return f'"reasoning_content":{quote(text)},"reasoning":{quote(text)}'


def _call(name: str, arguments: str) -> dict[str, object]:
    function = {"name": name, "arguments": arguments}
    return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}


def _call_delta(piece: CallPiece) -> dict[str, object]:
    if piece.name:
        return {"index": piece.number} | _call(piece.name, piece.arguments)
    return {"index": piece.number, "function": {"arguments": piece.arguments}}
