"""The fixed jobs behind reference vectors: each kind of setting, on short and long prompts."""

import random
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from spellproof.protocol.job import Job
from spellproof.protocol.release import Release
from spellproof.protocol.sampling import Sampling

REPLY_TOKENS = 24

TEXTS = (
    "The harbour froze in the second week of January, and the ferrymen",
    "def median(values):\n    ordered = sorted(values)\n    middle =",
    "Question: Why does bread rise, and why does salt slow it?\nAnswer:",
    "Hello! In 1907, 清水 and Zoë sailed from Tromsø with 12,480 € and a 🦊. They",
    "Three things to know before buying a second-hand bicycle:\n\n1.",
    "Dear Ms Okafor,\n\nThank you for your letter about the north field. We",
)

# Past the window of most sliding-window layers that have a short one, and a prefill chunk.
_LONG_PROMPTS = (700, 2200)

_GREEDY: tuple[dict[str, Any], ...] = (
    {},
    {},
    {},
    {},
    {"repetition_penalty": 1.3, "presence_penalty": 0.5},
    {"frequency_penalty": 0.8},
)
# Every one has a top-k, as vectors keep no more than the best tokens.
_SEEDED: tuple[dict[str, Any], ...] = (
    {"temperature": 1.0, "top_k": 50, "seed": 0},
    {"temperature": 0.7, "top_k": 40, "top_p": 0.9, "seed": 2**62 + 5},
    {"temperature": 1.4, "top_k": 40, "min_p": 0.05, "seed": -(2**40)},
    {"temperature": 0.9, "top_k": 8, "presence_penalty": 0.6, "seed": 42},
)


def plain_tokenizer(folder: Path) -> Tokenizer:
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def trial_jobs(folder: Path, release: Release) -> list[Job]:
    tokenizer = plain_tokenizer(folder)

    def job(text: str, longest: int, **settings: Any) -> Job:
        longest = min(longest, release.context_length - REPLY_TOKENS)
        start = tokenizer.encode("").ids[:1]  # of text, if the model has such a token
        ids = [
            *start,
            *tokenizer.encode(text, add_special_tokens=False).ids[len(start) - longest :],
        ]
        # A reply runs its full length, and tries `logit_bias` on the way.
        bias = dict.fromkeys(release.end_of_turn_ids, -100.0)
        settings = {"temperature": 0.0, "seed": 1, "logit_bias": bias, **settings}
        return Job(id="", prompt_ids=ids, sampling=Sampling(max_tokens=REPLY_TOKENS, **settings))

    short, (long, longer) = release.context_length, _LONG_PROMPTS
    return [
        *(job(text, short, **each) for text, each in zip(TEXTS, _GREEDY, strict=True)),
        *(job(text, short, **each) for text, each in zip(TEXTS[2:], _SEEDED, strict=True)),
        job(_logbook(long), long),
        job(_logbook(long + 1), long, **_SEEDED[0]),
        job(_logbook(longer), longer),
    ]


def _logbook(tokens: int) -> str:
    """Varied prose of more than so many tokens."""
    rng = random.Random(tokens)
    parts = (
        ("At dawn", "By noon", "After the rain", "Late that night", "On market day", "In the fog"),
        ("the cook", "our pilot", "a stranger", "the mate's sister", "the old surveyor", "nobody"),
        ("counted", "traded away", "mended", "lost", "asked about", "hauled aboard", "painted"),
        ("two", "seven", "a dozen", "some forty", "the last few", "ninety"),
        ("lanterns", "barrels of tar", "maps", "goats", "copper pans", "sacks of rye", "oars"),
        ("near the weir.", "for a wager.", "without a word.", "below deck.", "at the toll house."),
    )
    entries = (" ".join(map(rng.choice, parts)) for _ in range(tokens // 8))
    return " ".join(entries) + "\n\nLooking back on the whole voyage, I think that"
