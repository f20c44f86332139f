"""Fields of OpenAI's and vLLM's APIs that would change a reply, and that we cannot honour."""

import json

from spellproof.protocol.faults import CallerError
from spellproof.validator.api.body import Fields

# Each with the values that ask for nothing, which clients often send as their defaults.
HARMLESS_VALUES: dict[str, tuple[object, ...]] = {
    "functions": ([],),
    "function_call": ("none", "auto"),
    "verbosity": ("medium",),
    "modalities": (["text"],),
    "audio": (),
    "web_search_options": (),
    "store": (False,),
    "suffix": ("",),
    # vLLM's
    "min_tokens": (0,),
    "ignore_eos": (False,),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "bad_words": ([],),
    "allowed_token_ids": (),
    "logits_processors": ([],),
    "prompt_logprobs": (),
    "prompt_embeds": (),
    "truncate_prompt_tokens": (),
    "skip_special_tokens": (True,),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "chat_template": (),
    "documents": ([],),
    "structured_outputs": (),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    # llama.cpp's
    "grammar": ("",),
    "json_schema": (),
}

NOT_IN_CHAT: dict[str, tuple[object, ...]] = {"echo": (False,), "add_special_tokens": (False,)}
NOT_IN_COMPLETIONS: dict[str, tuple[object, ...]] = {
    "top_logprobs": (0,),
    "add_special_tokens": (True,),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "reasoning_effort": ("none",),
    "chat_template_kwargs": ({},),
}

# Definitions that are never used once their switch is "none".
_SWITCHES = {"tools": "tool_choice", "functions": "function_call"}


def refuse_unsupported(fields: Fields, also: dict[str, tuple[object, ...]]) -> None:
    """`also` adds the fields that only one endpoint cannot honour."""
    for name, value in fields.items():
        harmless = also.get(name, HARMLESS_VALUES.get(name))
        if harmless is None or value in harmless:
            continue
        if name not in _SWITCHES or fields.get(_SWITCHES[name]) != "none":
            raise unsupported(name, harmless)


def unsupported(name: str, harmless: tuple[object, ...]) -> CallerError:
    others = "".join(f", or send {json.dumps(value)}" for value in harmless)
    return CallerError(
        f"'{name}' is not supported. Leave it out{others}.",
        code="unsupported_parameter",
        param=name,
    )
