"""Probes: requests that the validator makes up, which reach a miner just as a caller's do."""

import random
from typing import Any

from spellproof.protocol.faults import CallerError
from spellproof.protocol.release import Release
from spellproof.protocol.sampling import Sampling, normalise
from spellproof.validator import agents
from spellproof.validator.api.constraint import constraint_of
from spellproof.validator.api.model import ServedModel
from spellproof.validator.api.tools import offer_of
from spellproof.validator.api.turn import thinking_after
from spellproof.validator.conversations import Messages, conversation
from spellproof.validator.text.prompt import Prompter

# A reply of this many tokens is enough to tell 8-bit weights, and takes a CPU under a second.
SHORT_REPLY = range(12, 21)

# The share of ordinary probes with a long prompt, and the share that allows each longest reply.
_LONG_PROMPT_SHARE = 0.04
_LONG_PROMPT_TOKENS = (400, 4000)
_REPLY_LIMITS = {8: 0.06, 64: 0.4, 128: 0.4, 256: 0.11, 512: 0.03}

# The share of probes that offer tools, where the model takes them; of those, the share that force
# a call; and of the others, the share that ask for JSON.
_TOOL_SHARE = 0.2
_FORCED_SHARE = 0.4
_JSON_SHARE = 0.15

# Roughly, for the English of a long prompt.
_TOKENS_PER_WORD = 1.4


class ProbeMaker:
    """Outside tests `rng` must be secret, as `random.SystemRandom` is."""

    def __init__(
        self,
        prompter: Prompter,
        release: Release,
        rng: random.Random,
        model: ServedModel | None = None,
    ) -> None:
        """With a `model`, some probes have tools and grammars."""
        self._model = model
        self._prompter = prompter
        self._release = release
        self._rng = rng

    def make(
        self,
        *,
        short: bool,
        context_length: int,
        seeded: bool,
        constrains: bool = False,
        prompt_tokens: int | None = None,
    ) -> tuple[list[int], Sampling]:
        """A fresh prompt and its settings, which together fit in `context_length`.

        `prompt_tokens` asks for a prompt of about that length, or an ordinary brief one if 0.
        """
        rng = self._rng
        if short:
            max_tokens = rng.choice(SHORT_REPLY)
        else:
            [limit] = rng.choices(list(_REPLY_LIMITS), list(_REPLY_LIMITS.values()))
            max_tokens = rng.choice([limit, rng.randint(max(1, limit // 2 - 3), limit)])
            if prompt_tokens is None and rng.random() < _LONG_PROMPT_SHARE:
                least, most = _LONG_PROMPT_TOKENS
                prompt_tokens = int(least * (most / least) ** rng.random())
        context_length = min(context_length, self._release.context_length)
        max_tokens = min(max_tokens, context_length // 2)
        room = context_length - max_tokens
        words = int(min(prompt_tokens or 0, room * 0.9) / _TOKENS_PER_WORD)
        messages = conversation(rng, brief=short, words=words)
        prompt_ids, grammar = self._as_agent(messages, constrains) or (self._render(messages), "")
        prompt_ids = prompt_ids[-room:]
        settings = self._settings(prompt_ids, seeded=seeded)
        sampling = Sampling(max_tokens=max_tokens, grammar=grammar, **settings)
        return prompt_ids, normalise(
            sampling,
            choice=0,
            vocab_size=self._release.vocab_size,
            fresh_seed=lambda: rng.getrandbits(63),
        )

    def _as_agent(self, messages: Messages, constrains: bool) -> tuple[list[int], str] | None:
        """Now and then, a prompt and a grammar made by the same code as an agent's."""
        if (model := self._model) is None:
            return None
        rng, fields = self._rng, dict[str, Any]()
        if self._prompter.dialect.calls and rng.random() < _TOOL_SHARE:
            fields["tools"] = agents.tools(rng)
            if constrains and rng.random() < _FORCED_SHARE:
                fields["tool_choice"] = agents.forced_choice(rng, fields["tools"])
        elif constrains and rng.random() < _JSON_SHARE:
            fields["response_format"] = agents.response_format(rng)
        else:
            return None
        try:
            offer = offer_of(fields, self._prompter.dialect)
            ids = (
                self._prompter.chat(messages, {"tools": offer.shown})
                if offer.shown
                else self._render(messages)
            )
            constraint = constraint_of(fields, offer, thinking_after(ids, model), model)
        except CallerError:  # nor could a caller have asked for it
            return None
        return ids, constraint.grammar if constraint else ""

    def _render(self, messages: Messages) -> list[int]:
        text = "\n\n".join(message["content"] for message in messages)
        if not self._prompter.has_template:
            return self._prompter.text(text)
        try:
            return self._prompter.chat(messages)
        except CallerError:  # some templates refuse a system prompt
            return self._prompter.chat([{"role": "user", "content": text}])

    def _settings(self, prompt_ids: list[int], *, seeded: bool) -> dict[str, Any]:
        """Each setting about as often as callers use it."""
        rng = self._rng
        temperatures = [0, 0, 0, 0.2, 0.5, 0.6, 0.7, 0.7, 0.8, 1, 1, round(rng.uniform(0, 2), 2)]
        biased = rng.sample(prompt_ids, min(len(prompt_ids), rng.randint(1, 3)))
        shares_and_values: dict[str, tuple[float, Any]] = {
            "seed": (0.15, rng.choice([0, 1, 42, 123, 1234, rng.getrandbits(rng.randint(4, 32))])),
            "top_p": (0.3, rng.choice([0.5, 0.8, 0.9, 0.9, 0.95, 0.95, 0.99])),
            "top_k": (0.15, rng.choice([5, 10, 20, 40, 50, 100])),
            "min_p": (0.1, rng.choice([0.01, 0.05, 0.1, 0.2])),
            "presence_penalty": (0.08, rng.choice([-0.3, 0.2, 0.5, 1.0, 1.5])),
            "frequency_penalty": (0.08, rng.choice([-0.2, 0.1, 0.3, 0.5, 1.0])),
            "repetition_penalty": (0.08, rng.choice([1.05, 1.1, 1.2, 1.3])),
            "logit_bias": (0.04, {token: float(rng.choice([-100, -5, -1, 1])) for token in biased}),
            "stop_token_ids": (0.02, (rng.randrange(self._release.vocab_size),)),
        }
        return {"temperature": float(rng.choice(temperatures)) if seeded else 0.0} | {
            name: value
            for name, (share, value) in shares_and_values.items()
            if rng.random() < share
        }
