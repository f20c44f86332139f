"""Made-up conversations, for probes and for a soak's traffic.

Every request holds an invented name and a number, which give it over 30 bits of entropy before its
wording and subject add more. So none comes twice, and no miner can answer from another's work.
"""

import random
import tomllib
from functools import cache
from importlib.resources import files

Messages = list[dict[str, str]]

_CONSONANTS = "bdfghjklmnprstvz"
_VOWELS = "aeiou"


def conversation(rng: random.Random, *, brief: bool = False, words: int = 0) -> Messages:
    """Messages that end with the user's turn. `brief` keeps to one turn, and `words` puts a
    document of about that length into the last."""
    messages = []
    if rng.random() < 0.4:
        messages.append({"role": "system", "content": _say(rng, "system")})
    for _ in range(0 if brief else rng.choices([0, 1, 2, 3], [75, 17, 6, 2])[0]):
        messages.append({"role": "user", "content": _say(rng, "request")})
        messages.append({"role": "assistant", "content": _prose(rng, rng.randint(5, 25))})
    if words:
        request = f"{_prose(rng, words)}\n\n{_say(rng, 'about_document')}"
    else:
        request = _say(rng, "other_script" if rng.random() < 0.2 else "request")
    return [*messages, {"role": "user", "content": request}]


def _prose(rng: random.Random, words: int) -> str:
    sentences = []
    while words > 0:
        sentences.append(_say(rng, "sentence") + rng.choices([" ", "\n\n"], [5, 1])[0])
        words -= len(sentences[-1].split())
    return "".join(sentences).strip()


def _say(rng: random.Random, kind: str) -> str:
    phrases = _phrases()
    name = "".join(rng.choice(_CONSONANTS) + rng.choice(_VOWELS) for _ in range(3))
    slots = {slot: rng.choice(phrases[slot]) for slot in ("topic", "place", "job", "thing", "tone")}
    return rng.choice(phrases[kind]).format(
        name=name.capitalize(), number=rng.randint(2, 9999), few=rng.randint(3, 12), **slots
    )


@cache
def _phrases() -> dict[str, list[str]]:
    return tomllib.loads((files(__package__) / "phrases.toml").read_text(encoding="utf-8"))
