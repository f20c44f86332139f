"""The jobs that the benchmark sends. Each kind is seeded by its pool's name, so calibration, which
has a seed of its own, saw none of them."""

import random
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from spellproof.protocol.job import Job
from spellproof.protocol.release import Release
from spellproof.protocol.sampling import Sampling, normalise
from spellproof.validator.conversations import conversation
from spellproof.validator.probes import ProbeMaker
from spellproof.validator.text.prompt import Prompter


class Traffic:
    def __init__(self, prompter: Prompter, release: Release, seed: str) -> None:
        self.rng = random.Random(seed)
        self.release = release
        self._prompter = prompter
        self._maker = ProbeMaker(prompter, release, self.rng)

    def job(self, prompt_ids: list[int], **settings: Any) -> Job:
        sampling = normalise(
            Sampling(**settings),
            choice=0,
            vocab_size=self.release.vocab_size,
            fresh_seed=lambda: self.rng.getrandbits(63),
        )
        return Job(id=f"{self.rng.getrandbits(64):x}", prompt_ids=prompt_ids, sampling=sampling)

    def prompt(self) -> list[int]:
        return self.probe().prompt_ids

    def probe(self) -> Job:
        """A follow-up probe, as the validator makes them."""
        return self._made(short=True)

    def ordinary(self, most: int = 512) -> Job:
        """A chat with the settings that callers use, and a brief prompt."""
        job = self._made(short=False)
        return self.limited(job, min(most, job.sampling.max_tokens))

    def long_reply(self) -> Job:
        return self.limited(self._made(short=False), self.rng.randint(300, 500))

    def one_token(self) -> Job:
        return self.limited(self.probe(), 1)

    def long_prompt(self) -> Job:
        return self.limited(self._made(short=False, prompt_tokens=4400), 128)

    def any_temperature(self) -> Job:
        """From 0 to 2, with each truncation and penalty on half of the jobs."""
        rng = self.rng
        settings = {
            "top_p": rng.uniform(0.3, 1),
            "top_k": rng.choice([1, 2, 5, 40, 200]),
            "min_p": rng.uniform(0, 0.3),
            "presence_penalty": rng.uniform(-1, 2),
            "frequency_penalty": rng.uniform(-0.5, 2),
            "repetition_penalty": rng.uniform(0.8, 2),
        }
        some = {name: value for name, value in settings.items() if rng.random() < 0.5}
        return self.job(self.prompt(), max_tokens=128, temperature=rng.randint(0, 20) / 10, **some)

    def loop(self) -> Job:
        """A reply that repeats itself, because it is asked to and rewarded for it."""
        words = conversation(self.rng, brief=True)[-1]["content"].split()[: self.rng.randint(1, 5)]
        ids = self._prompter.text(f"{' '.join(words)} " * 6)
        return self.job(ids, max_tokens=192, temperature=0, presence_penalty=-1.0)

    def other_script(self) -> Job:
        while (text := conversation(self.rng, brief=True)[-1]["content"]).isascii():
            pass
        return replace(self.ordinary(), prompt_ids=self.ask(text))

    def brief_answer(self) -> Job:
        """A question whose answer soon ends, so that there is an end to suppress."""
        first, second = self.rng.randint(2, 999), self.rng.randint(2, 999)
        question = f"Is {first} larger than {second}? Answer in one short sentence."
        return replace(self.limited(self.ordinary(), 32), prompt_ids=self.ask(question))

    def ask(self, text: str) -> list[int]:
        if self._prompter.has_template:
            return self._prompter.chat([{"role": "user", "content": text}])
        return self._prompter.text(text)

    def _made(self, *, short: bool, prompt_tokens: int = 0) -> Job:
        ids, sampling = self._maker.make(
            short=short,
            context_length=self.release.context_length,
            seeded=True,
            prompt_tokens=prompt_tokens,
        )
        return Job(id=f"{self.rng.getrandbits(64):x}", prompt_ids=ids, sampling=sampling)

    def limited(self, job: Job, max_tokens: int) -> Job:
        room = self.release.context_length - len(job.prompt_ids)
        return replace(job, sampling=replace(job.sampling, max_tokens=min(max_tokens, room)))


Kind = Callable[[Traffic], Job]
