"""Assemble: from deliveries of tokens to the bytes of a reply, streamed or plain.

JSON is written from templates, which costs a token a fraction of a microsecond. It is all ASCII, so
no client can guess a wrong charset, or take U+2028 for the end of an event's line.
"""

import json
import secrets
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from json.encoder import encode_basestring_ascii as quote

from spellproof.protocol.faults import ValidatorFault
from spellproof.protocol.job import Token
from spellproof.protocol.transcript import Finish
from spellproof.validator.api.logprobs import ChatLogprobs, CompletionLogprobs, Logprobs
from spellproof.validator.api.model import Chooser, ServedModel
from spellproof.validator.api.plan import Plan, plan_chat, plan_completion
from spellproof.validator.service import Reply
from spellproof.validator.text.assembler import Assembler


@dataclass(frozen=True)
class Endpoint:
    """How chat and completions differ. Each `%s` takes a JSON string."""

    plan: Callable[[bytes, Chooser], Plan]
    logprobs: Callable[[ServedModel, int, bool], Logprobs]
    id_prefix: str
    plain_object: str
    plain_text: str
    chunk_object: str
    first_text: str
    next_text: str
    no_text: str


CHAT = Endpoint(
    plan_chat,
    ChatLogprobs,
    id_prefix="chatcmpl-",
    plain_object="chat.completion",
    plain_text='"message":{"role":"assistant","content":%s,"refusal":null}',
    chunk_object="chat.completion.chunk",
    first_text='"delta":{"role":"assistant","content":%s}',
    next_text='"delta":{"content":%s}',
    no_text='"delta":{}',
)
COMPLETIONS = Endpoint(
    plan_completion,
    CompletionLogprobs,
    id_prefix="cmpl-",
    plain_object="text_completion",
    plain_text='"text":%s',
    chunk_object="text_completion",
    first_text='"text":%s',
    next_text='"text":%s',
    no_text='"text":""',
)


class ReplyWriter(ABC):
    """Both kinds of reply get their text and logprobs here, so they cannot differ."""

    __slots__ = ("_assemblers", "_endpoint", "_envelope", "_logprobs", "_plan", "_unfinished", "id")

    def __init__(self, endpoint: Endpoint, plan: Plan) -> None:
        self.id = endpoint.id_prefix + secrets.token_hex(16)
        self._endpoint = endpoint
        self._plan = plan
        model = plan.model
        kind = endpoint.chunk_object if plan.options.stream else endpoint.plain_object
        self._envelope = (
            f'{{"id":"{self.id}","object":"{kind}","created":{int(time.time())},'
            f'"model":{quote(model.name)},"system_fingerprint":"{model.release.id[:16]}","choices":['
        )
        strips = [prompt.opens_text and model.vocabulary.dummy_prefix for prompt in plan.prompts]
        self._assemblers = tuple(Assembler(plan.rules, strip_space=strip) for strip in strips)
        self._logprobs: Sequence[Logprobs] = ()
        if plan.top_logprobs is not None:
            self._logprobs = [endpoint.logprobs(model, plan.top_logprobs, s) for s in strips]
        self._unfinished = len(plan.choices)

    def add(self, choice: int, tokens: list[Token], finish: Finish | None, reply: Reply) -> bytes:
        """What to send now, if anything. A stop string is reported to `reply` at once."""
        assembler = self._assemblers[choice]
        if assembler.finish:
            return b""
        before = assembler.tokens
        text = assembler.feed(tokens, finish)
        if self._logprobs:
            self._logprobs[choice].add(tokens[: assembler.tokens - before])
        if assembler.finish:
            self._unfinished -= 1
            if assembler.cut_short:
                reply.stop(choice, assembler.tokens)
        return self._write(choice, text).encode()

    def has_ended(self, choice: int) -> bool:
        return self._assemblers[choice].finish is not None

    def end(self) -> bytes:
        """The rest of the reply, to be sent once its usage is on record."""
        if self._unfinished:
            raise ValidatorFault("The reply broke off before the model had finished.")
        return self._end().encode()

    @abstractmethod
    def _write(self, choice: int, text: str) -> str: ...

    @abstractmethod
    def _end(self) -> str: ...

    def _choice(self, choice: int, text: str, *, logprobs: bool, finished: bool) -> str:
        scores = self._logprobs[choice].take() if logprobs and self._logprobs else "null"
        ending = "null"
        if finished:
            assembler = self._assemblers[choice]
            ending = (
                f'"{assembler.finish_reason}","stop_reason":{json.dumps(assembler.stop_reason)}'
            )
        return f'{{"index":{choice},{text},"logprobs":{scores},"finish_reason":{ending}}}'

    def _usage(self) -> str:
        prompt = self._plan.prompt_tokens
        completion = sum(assembler.tokens for assembler in self._assemblers)
        return (
            f',"usage":{{"prompt_tokens":{prompt},"completion_tokens":{completion},'
            f'"total_tokens":{prompt + completion}{self._usage_details()}}}'
        )

    def _usage_details(self) -> str:
        return ""


class PlainWriter(ReplyWriter):
    def __init__(self, endpoint: Endpoint, plan: Plan) -> None:
        super().__init__(endpoint, plan)
        self._pieces = [[prompt.echo] for prompt in plan.prompts]

    def _write(self, choice: int, text: str) -> str:
        self._pieces[choice].append(text)
        return ""

    def _end(self) -> str:
        texts = (self._message(i, "".join(pieces)) for i, pieces in enumerate(self._pieces))
        choices = (self._choice(*each, logprobs=True, finished=True) for each in enumerate(texts))
        return f"{self._envelope}{','.join(choices)}]{self._usage()}}}"

    def _message(self, choice: int, text: str) -> str:
        return self._endpoint.plain_text % quote(text)


class StreamWriter(ReplyWriter):
    __slots__ = ("_final_usage", "_heads", "_last_finish", "_opened", "_running_usage", "_tail")

    def __init__(self, endpoint: Endpoint, plan: Plan) -> None:
        super().__init__(endpoint, plan)
        options = plan.options.stream_options
        self._final_usage = bool(options.include_usage)
        self._running_usage = self._final_usage and bool(options.continuous_usage_stats)
        self._opened = False
        # What surrounds the text of an event, if nothing else in it changes. Heads are by choice.
        self._heads: tuple[str, ...] = ()
        self._tail = ""
        self._last_finish = ""

    def add(self, choice: int, tokens: list[Token], finish: Finish | None, reply: Reply) -> bytes:
        if self._heads and not finish and (text := self._assemblers[choice].skim(tokens)):
            return f"{self._heads[choice]}{quote(text)}{self._tail}".encode()
        return super().add(choice, tokens, finish, reply)

    def _write(self, choice: int, text: str) -> str:
        events = "" if self._opened else self._open()
        if text or (self._logprobs and self._logprobs[choice].entries):
            events += self._event(choice, self._endpoint.next_text % quote(text), logprobs=True)
        if self._assemblers[choice].finish:
            finish = self._event(choice, self._endpoint.no_text, finished=True)
            if self._unfinished:
                return events + finish
            self._last_finish = finish  # a client may leave on seeing it, so it waits for `end`
        return events

    def _open(self) -> str:
        """OpenAI's client needs every choice opened in order, and with no logprobs."""
        self._opened = True
        endpoint, prompts = self._endpoint, self._plan.prompts
        if not (self._logprobs or self._running_usage):
            templates = (self._event(choice, endpoint.next_text) for choice in range(len(prompts)))
            self._heads, tails = zip(*(each.rsplit("%s", 1) for each in templates), strict=True)
            self._tail = sys.intern(tails[0])
        return "".join(
            self._event(choice, self._first_text(prompt.echo))
            for choice, prompt in enumerate(prompts)
            if prompt.echo or endpoint is CHAT
        )

    def _first_text(self, echo: str) -> str:
        return self._endpoint.first_text % quote(echo)

    def _event(
        self, choice: int, text: str, *, logprobs: bool = False, finished: bool = False
    ) -> str:
        body = self._choice(choice, text, logprobs=logprobs, finished=finished)
        usage = self._usage() if self._running_usage else ',"usage":null' * self._final_usage
        return f"data: {self._envelope}{body}]{usage}}}\n\n"

    def _end(self) -> str:
        usage = f"data: {self._envelope}]{self._usage()}}}\n\n" if self._final_usage else ""
        return f"{self._last_finish}{usage}data: [DONE]\n\n"
