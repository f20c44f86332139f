"""Probes: requests that the validator makes up, which reach a miner just as a caller's do."""

import random
from typing import Any

from spellproof.protocol.faults import CallerError
from spellproof.protocol.release import Release
from spellproof.protocol.sampling import Sampling, normalise
from spellproof.validator.conversations import Messages, conversation
from spellproof.validator.text.prompt import Prompter

# A reply of this many tokens is enough to tell 8-bit weights, and takes a CPU under a second.
SHORT_REPLY = range(12, 21)

# The share of ordinary probes with a long prompt, and the share that allows each longest reply.
_LONG_PROMPT_SHARE = 0.04
_LONG_PROMPT_TOKENS = (400, 4000)
_REPLY_LIMITS = {8: 0.06, 64: 0.4, 128: 0.4, 256: 0.11, 512: 0.03}

# Roughly, for the English of a long prompt.
_TOKENS_PER_WORD = 1.4


class ProbeMaker:
    """Outside tests `rng` must be secret, as `random.SystemRandom` is."""

    def __init__(self, prompter: Prompter, release: Release, rng: random.Random) -> None:
        self._prompter = prompter
        self._release = release
        self._rng = rng

    def make(
        self, *, short: bool, context_length: int, seeded: bool, prompt_tokens: int | None = None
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
        prompt_ids = self._render(conversation(rng, brief=short, words=words))[-room:]
        sampling = Sampling(max_tokens=max_tokens, **self._settings(prompt_ids, seeded=seeded))
        return prompt_ids, normalise(
            sampling,
            choice=0,
            vocab_size=self._release.vocab_size,
            fresh_seed=lambda: rng.getrandbits(63),
        )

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
