"""What callers ask. A visit is one caller's stay: it yields requests, and is sent what they answer.

Each visit draws from its own seeded source, so a seed gives the same visits at any speed.
"""

import random
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from spellproof.protocol.faults import SetupError
from spellproof.soak.prompts import Body
from spellproof.soak.settings import listed
from spellproof.validator import agents
from spellproof.validator.conversations import Messages, conversation

# Made-up documents take about this many tokens a word, and their question this many more.
_TOKENS_PER_WORD = 1.5
_QUESTION_TOKENS = 200

# Text whose characters take several tokens each, with marks, joiners and both directions.
SCRIPTS = (
    "ข้อ ๑ ถูก ข้อ ๒ ผิด",
    "清水寺の桜、満開。",
    "between **⌈m/2⌉** and **m** children",
    "👩‍👩‍👧 🦊🌧️ 🇳🇴 👍🏽",
    "नमस्ते दुनिया, क्षमा",
    "مرحبا بالعالم ١٢٣",
    "שָׁלוֹם עוֹלָם",
    "안녕하세요, 뷁 세계",
    "Tiếng Việt, mañana, e\u0301te\u0301",
    "𝔘𝔫𝔦 ∀x∈ℝ 𐍈 ሰላም",
    "one\u2028two\r\n\ufffd <b>&amp;</b> \x1b[31m",
)
_FOLLOW_UPS = (
    "Go on.",
    "Why?",
    "Shorter, please.",
    "Say that in French.",
    "例を挙げて。",
    "👍 more",
)
# Beside the first few, these end inside usual tokens, or span two.
_USUAL_STOPS = ("\n\n", ".", "</answer>", "User:", "he", "in", "e t", "s a", ", a", "on")
_PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 12},
        "城市": {"enum": ["京都", "Zürich", "🦊"]},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
    },
    "required": ["name", "城市", "age"],
    "additionalProperties": False,
}


@dataclass(frozen=True)
class Request:
    body: Body
    reading_pause: float = 0.0  # seconds after each event of a stream
    leave_after_events: int | None = None
    leave_after_seconds: float | None = None

    @property
    def chat(self) -> bool:
        return "messages" in self.body


@dataclass(frozen=True)
class Shape:
    """What bounds the traffic."""

    context_length: int
    longest_prompt: int
    longest_reply: int
    greedy: bool
    chat: bool  # whether the model has a chat template
    fragments: Sequence[int]  # ids that spell only part of a character
    vocab_size: int
    own_prompts: Sequence[Body] = ()
    tools: bool = False  # whether the template takes them


# The requests of one step go out together. The visit is sent the first one's text.
Visit = Generator[list[Request], str, None]


class Caller:
    """Makes up one visit's requests."""

    def __init__(self, rng: random.Random, shape: Shape) -> None:
        self.rng = rng
        self.shape = shape

    def asks(self, said: Messages | str, **fixed: Any) -> Request:
        rng, longest = self.rng, self.shape.longest_reply
        if not (self.shape.chat or isinstance(said, str)):
            said = "\n\n".join(str(message.get("content") or "") for message in said)
        body: Body = {"prompt": said} if isinstance(said, str) else {"messages": said}
        body["max_tokens"] = round(longest ** rng.uniform(0.5, 1)) if rng.random() < 0.95 else 1
        body["stream"] = rng.random() < 0.7
        if rng.random() < 0.25:
            top = rng.choice([0, 1, 5, 20])
            body |= (
                {"logprobs": True, "top_logprobs": top} if "messages" in body else {"logprobs": top}
            )
        body |= self._sampling() | fixed
        if self.shape.greedy:
            body["temperature"] = 0
        if body["stream"]:
            body["stream_options"] = {"include_usage": True}
        return Request(body)

    def chat(self) -> Visit:
        yield [self.asks(conversation(self.rng))]

    def multi_turn(self) -> Visit:
        messages = conversation(self.rng, brief=True)
        for _ in range(self.rng.randint(2, 4)):
            answer = yield [self.asks(messages)]
            more = {"role": "user", "content": self.rng.choice(_FOLLOW_UPS)}
            messages = [*messages, {"role": "assistant", "content": answer}, more]

    def scripts(self) -> Visit:
        yield [self.asks(self._refrain())]

    def stops(self) -> Visit:
        stop = self.rng.sample(_USUAL_STOPS, self.rng.randint(1, 4))
        kept = self.rng.random() < 0.3
        yield [self.asks(conversation(self.rng), stop=stop, include_stop_str_in_output=kept)]

    def aimed_stops(self) -> Visit:
        """The same request again, with stops cut from its own answer, wherever the tokens end."""
        rng = self.rng
        said = self._refrain() if rng.random() < 0.6 else conversation(rng, brief=True)
        first = self.asks(said, seed=rng.getrandbits(31))
        if answer := (yield [first]):
            start = int(rng.random() * len(answer))
            stop = answer[start : start + rng.randint(1, 5)]
            near_miss = answer[: rng.randint(1, 8)] + "\u2042"  # is held back, and then let go
            stops = {"stop": [near_miss, stop], "include_stop_str_in_output": rng.random() < 0.3}
            yield [Request(first.body | stops)]

    def broken_bytes(self) -> Visit:
        """The model is pushed towards pieces of characters, most of which never become one."""
        pieces = self.rng.sample(self.shape.fragments, min(24, len(self.shape.fragments)))
        bias = {str(each): self.rng.randint(8, 14) for each in pieces}
        yield [self.asks(self._refrain(), logit_bias=bias)]

    def choices(self) -> Visit:
        stop = self.rng.choice(_USUAL_STOPS)
        yield [self.asks(conversation(self.rng, brief=True), n=self.rng.randint(2, 3), stop=stop)]

    def json_output(self) -> Visit:
        schema = {"type": "json_schema", "json_schema": {"name": "person", "schema": _PERSON}}
        form = self.rng.choice([schema, schema, {"type": "json_object"}])
        said, longest = conversation(self.rng, brief=True), self.shape.longest_reply
        yield [self.asks(said, response_format=form, max_tokens=longest, stop_token_ids=[])]

    def tool_loop(self) -> Visit:
        """A forced call, and then a turn in which the model has a result and a free choice."""
        rng, messages = self.rng, conversation(self.rng, brief=True)
        if not self.shape.tools:
            yield [self.asks(messages)]
            return
        fixed = {"tools": (tools := agents.tools(rng)), "stop_token_ids": []}
        longest = self.shape.longest_reply
        yield [self.asks(messages, tool_choice="required", max_tokens=longest, **fixed)]
        function = {"name": tools[0]["function"]["name"], "arguments": "{}"}
        call = {"role": "assistant", "tool_calls": [{"id": "call_1", "function": function}]}
        result = {"role": "tool", "tool_call_id": "call_1", "content": rng.choice(SCRIPTS)}
        yield [self.asks(messages, **fixed | {"messages": [*messages, call, result]})]

    def reasoning(self) -> Visit:
        said, stop = conversation(self.rng, brief=True), self.rng.choice(_USUAL_STOPS)
        thinking = {"chat_template_kwargs": {"enable_thinking": True}} if self.shape.chat else {}
        yield [self.asks(said, stop=stop, **thinking)]

    def long_prompt(self) -> Visit:
        room = self.shape.context_length - self.shape.longest_reply - _QUESTION_TOKENS
        tokens = max(1, min(self.shape.longest_prompt, room)) / 6 ** self.rng.random()
        yield [self.asks(conversation(self.rng, brief=True, words=int(tokens / _TOKENS_PER_WORD)))]

    def burst(self) -> Visit:
        brief = min(16, self.shape.longest_reply)
        many = range(self.rng.randint(4, 12))
        yield [self.asks(conversation(self.rng, brief=True), max_tokens=brief) for _ in many]

    def slow_reader(self) -> Visit:
        request = self.asks(conversation(self.rng), stream=True)
        yield [replace(request, reading_pause=self.rng.uniform(2, 8) / request.body["max_tokens"])]

    def cancel(self) -> Visit:
        request = self.asks(conversation(self.rng), max_tokens=self.shape.longest_reply)
        if request.body["stream"] and self.rng.random() < 0.8:
            yield [replace(request, leave_after_events=self.rng.randint(1, 12))]
        else:
            yield [replace(request, leave_after_seconds=self.rng.expovariate(1))]

    def own(self) -> Visit:
        fields = dict(self.rng.choice(self.shape.own_prompts))
        yield [self.asks(fields.pop("messages"), **fields)]

    def _refrain(self) -> str:
        """Even a small model goes on with a line that it has seen three times."""
        line = self.rng.choice(SCRIPTS)
        return f"{self.rng.getrandbits(24)}\n" + f"{line}\n" * 3

    def _sampling(self) -> Body:
        """Each setting more often than real callers use it, and out to its edges."""
        rng, ids = self.rng, range(self.shape.vocab_size)
        shares_and_values: dict[str, tuple[float, Any]] = {
            "temperature": (0.9, rng.choice([0, 0, 0, 1e-6, 0.2, 0.7, 0.7, 0.8, 1, 1.3, 2])),
            "seed": (0.8, rng.choice([0, -1, 2**63 - 1, *(rng.getrandbits(31) for _ in range(9))])),
            "top_p": (0.3, rng.choice([0, 0.1, 0.5, 0.9, 0.95, 1])),
            "top_k": (0.2, rng.choice([-1, 1, 2, 20, 50, 1000])),
            "min_p": (0.15, rng.choice([0.01, 0.05, 0.3, 1])),
            "presence_penalty": (0.1, rng.choice([-1, 0.5, 2])),
            "frequency_penalty": (0.1, rng.choice([-0.5, 0.3, 2])),
            "repetition_penalty": (0.1, rng.choice([0.9, 1.1, 1.5])),
            "logit_bias": (0.05, {str(each): rng.choice([-100, 5]) for each in rng.sample(ids, 8)}),
            "stop_token_ids": (0.05, rng.sample(ids[:400], 20)),  # low ids are the common ones
        }
        return {name: v for name, (share, v) in shares_and_values.items() if rng.random() < share}


class Kind(NamedTuple):
    weight: float
    visit: Callable[[Caller], Visit]


KINDS = {
    "chat": Kind(24, Caller.chat),
    "multi-turn": Kind(6, Caller.multi_turn),
    "scripts": Kind(14, Caller.scripts),
    "stops": Kind(10, Caller.stops),
    "aimed-stops": Kind(12, Caller.aimed_stops),
    "broken-bytes": Kind(6, Caller.broken_bytes),
    "choices": Kind(5, Caller.choices),
    "json": Kind(5, Caller.json_output),
    "tools": Kind(4, Caller.tool_loop),
    "reasoning": Kind(3, Caller.reasoning),
    "long-prompt": Kind(3, Caller.long_prompt),
    "burst": Kind(3, Caller.burst),
    "slow-reader": Kind(7, Caller.slow_reader),
    "cancel": Kind(10, Caller.cancel),
    "own": Kind(100, Caller.own),  # as much as all the others
}


def chosen_kinds(names: str, *, own_prompts: bool) -> dict[str, Kind]:
    wanted = [name for name in KINDS if own_prompts or name != "own"]
    if names != "all":
        wanted = listed(names)
    if unknown := [name for name in wanted or [names] if name not in KINDS]:
        raise SetupError(f"there is no traffic named {unknown[0]}; choose from {', '.join(KINDS)}")
    if own_prompts != ("own" in wanted):
        raise SetupError("--prompts FILE and the traffic named own go together")
    return {name: KINDS[name] for name in wanted}


def visit(seed: int, number: int, kinds: dict[str, Kind], shape: Shape) -> tuple[str, Visit]:
    rng = random.Random(f"visit {seed} {number}")
    [name] = rng.choices(list(kinds), [kind.weight for kind in kinds.values()])
    return name, kinds[name].visit(Caller(rng, shape))
