"""Parse and render: from a request's body to the choices to generate and the reply to write.

Whatever passes here, an honest miner can run.
"""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Any, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import replace

from spellproof.protocol.evidence import TOP
from spellproof.protocol.faults import CallerError
from spellproof.protocol.lark import Thinking
from spellproof.protocol.sampling import Sampling, normalise
from spellproof.validator.api import limits
from spellproof.validator.api.body import Fields, convert, invalid, missing, parse_object
from spellproof.validator.api.constraint import Constraint, constraint_of
from spellproof.validator.api.messages import ChatMessage, for_template
from spellproof.validator.api.model import Chooser, ServedModel
from spellproof.validator.api.tools import NO_OFFER, offer_of
from spellproof.validator.api.turn import template_variables, thinking_after, turn_rules
from spellproof.validator.api.unsupported import (
    NOT_IN_CHAT,
    NOT_IN_COMPLETIONS,
    refuse_unsupported,
    unsupported,
)
from spellproof.validator.service import Choice
from spellproof.validator.text.assembler import TextRules
from spellproof.validator.text.holdback import Markers
from spellproof.validator.text.prompt import context_exceeded
from spellproof.validator.text.turn import TurnRules

_Positive = Annotated[int, Meta(ge=1)]
_TopCount = Annotated[int, Meta(ge=0, le=TOP)]
_Stop = Annotated[str, Meta(max_length=limits.MAX_STOP_CHARS)]


class StreamOptions(Struct, frozen=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Options(Struct, kw_only=True):
    """The fields of both endpoints, but for most of `Sampling`."""

    model: str = ""
    n: Annotated[int, Meta(ge=1, le=limits.MAX_CHOICES)] = 1
    best_of: int = 1
    top_p: float = 1.0  # one more value than `Sampling` takes
    max_tokens: _Positive | None = None
    max_completion_tokens: _Positive | None = None
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=limits.MAX_STOPS)] = ""
    include_stop_str_in_output: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    audit_first: bool = False


class _ChatRequest(Options, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1, max_length=limits.MAX_MESSAGES)]
    logprobs: bool = False
    top_logprobs: _TopCount = 0


class _CompletionRequest(Options, kw_only=True):
    prompt: str | Annotated[list[int | str | list[int]], Meta(min_length=1)]
    logprobs: _TopCount | bool = False  # a count, in which 0 asks for the chosen token's alone
    echo: bool = False


class Prompt(NamedTuple):
    ids: list[int]
    opens_text: bool  # the reply starts a text, and does not continue one
    echo: str = ""


@dataclass(frozen=True)
class Plan:
    model: ServedModel
    options: Options
    prompts: list[Prompt]  # by choice
    choices: list[Choice]
    prompt_tokens: int
    rules: TextRules
    top_logprobs: int | None  # none if the caller wants no logprobs
    constraint: Constraint | None
    turn: TurnRules | None  # none if the reply is all answer


def plan_chat(body: bytes, choose: Chooser) -> Plan:
    fields = _fields(body, "messages", NOT_IN_CHAT)
    request = convert(fields, _ChatRequest)
    model = choose(request.model)
    sampling = _settings(fields, request, model)
    if request.top_logprobs and not request.logprobs:
        raise invalid("top_logprobs", "it needs 'logprobs' to be true")
    prompter = model.prompter
    offer = offer_of(fields, prompter.dialect)
    messages = for_template(request.messages, prompter.dialect)
    variables = template_variables(fields, offer, prompter.template)
    ids = _checked(prompter.chat(messages, variables), "messages", model)
    thinking = thinking_after(ids, model)
    return _plan(
        request,
        sampling,
        [Prompt(ids, opens_text=True)],
        request.top_logprobs if request.logprobs else None,
        model,
        constraint_of(fields, offer, thinking, model),
        turn_rules(offer, thinking, model),
    )


def plan_completion(body: bytes, choose: Chooser) -> Plan:
    fields = _fields(body, "prompt", NOT_IN_COMPLETIONS)
    request = convert(fields, _CompletionRequest)
    model = choose(request.model)
    sampling = _settings(fields, request, model)
    top_logprobs = None if request.logprobs is False else int(request.logprobs)
    if request.echo and top_logprobs is not None:
        raise CallerError(
            "'echo' is not supported together with 'logprobs', as prompts are not scored.",
            code="unsupported_parameter",
            param="echo",
        )
    batch = _batch(request.prompt)
    if len(batch) * request.n > limits.MAX_CHOICES:
        raise invalid("prompt", f"prompts times 'n' is over the limit of {limits.MAX_CHOICES}")
    prompts = [_continuation(prompt, request.echo, model) for prompt in batch]
    if sum(len(prompt.echo) for prompt in prompts) * request.n > limits.MAX_ECHO_CHARS:
        raise invalid("echo", f"the choices would repeat over {limits.MAX_ECHO_CHARS} characters")
    constraint = constraint_of(fields, NO_OFFER, Thinking.NO, model)
    return _plan(request, sampling, prompts, top_logprobs, model, constraint)


def _fields(body: bytes, required: str, also_unsupported: dict[str, tuple[object, ...]]) -> Fields:
    """Null stands for an absent field, and 5.0 for 5, as in JSON Schema."""
    fields = {
        name: int(value) if isinstance(value, float) and value.is_integer() else value
        for name, value in parse_object(body).items()
        if value is not None
    }
    if required not in fields:
        raise missing(required)
    refuse_unsupported(fields, also_unsupported)
    return fields


def _settings(fields: Fields, options: Options, model: ServedModel) -> Sampling:
    """The caller's sampling settings, with as many tokens as it allows in an empty context."""
    if options.best_of not in (1, options.n):
        raise unsupported("best_of", (options.n,))
    context = model.release.context_length
    wanted = options.max_completion_tokens or options.max_tokens or context
    fields = fields | {"max_tokens": min(wanted, context)}
    if options.top_p == 0:  # OpenAI takes it to mean the best token alone; vLLM refuses it
        fields |= {"top_p": 1, "top_k": 1}
    sampling = convert(fields, Sampling)
    for param, ids, most in (
        ("logit_bias", sampling.logit_bias, limits.MAX_LOGIT_BIASES),
        ("stop_token_ids", sampling.stop_token_ids, limits.MAX_STOP_IDS),
    ):
        if len(ids) > most:
            raise invalid(param, f"it has {len(ids)} entries, and the limit is {most}")
        _check_ids(ids, param, model)
    return sampling


def _batch(prompt: str | list[Any]) -> list[str | list[int]]:
    if isinstance(prompt, str) or (kinds := set(map(type, prompt))) == {int}:
        return [prompt]
    if int in kinds:
        raise invalid("prompt", "it mixes token ids with whole prompts")
    return prompt


def _continuation(prompt: str | list[int], echo: bool, model: ServedModel) -> Prompt:
    ids = model.prompter.text(prompt) if isinstance(prompt, str) else prompt
    opens_text = model.silent_ids.issuperset(_checked(ids, "prompt", model))
    if not echo:
        return Prompt(ids, opens_text)
    if not isinstance(prompt, str):
        spelled = b"".join(model.vocabulary.spellings[i] for i in ids if i not in model.silent_ids)
        prompt = spelled.removeprefix(b" " * model.vocabulary.dummy_prefix).decode(errors="replace")
    return Prompt(ids, opens_text, prompt)


def _checked(ids: list[int], param: str, model: ServedModel) -> list[int]:
    if not ids:
        raise invalid(param, "it has no tokens for the model to continue")
    if len(ids) >= model.release.context_length:
        raise context_exceeded(model.release.context_length, len(ids), param)
    _check_ids(ids, param, model)
    return ids


def _check_ids(ids: Iterable[int], param: str, model: ServedModel) -> None:
    size = model.release.vocab_size
    if min(ids, default=0) < 0 or max(ids, default=0) >= size:
        raise invalid(param, f"this model's token ids run from 0 to {size - 1}")


def _plan(
    options: Options,
    sampling: Sampling,
    prompts: list[Prompt],
    top_logprobs: int | None,
    model: ServedModel,
    constraint: Constraint | None,
    turn: TurnRules | None = None,
) -> Plan:
    release = model.release
    if constraint:
        sampling = replace(sampling, grammar=constraint.grammar)
    if top_logprobs is not None and (options.audit_first or not options.stream):
        sampling = _holdable(sampling, options, len(prompts) * options.n * (top_logprobs + 1))
    choices = []
    for prompt in prompts:
        room = release.context_length - len(prompt.ids)
        clamped = replace(sampling, max_tokens=min(sampling.max_tokens, room))
        for choice in range(options.n):
            settings = normalise(
                clamped, choice=choice, vocab_size=release.vocab_size, fresh_seed=_fresh_seed
            )
            choices.append(Choice(prompt.ids, settings))
    rules = _text_rules(
        model.unparsed_ids if turn else model.silent_ids,
        (options.stop,) if isinstance(options.stop, str) else tuple(options.stop),
        frozenset(sampling.stop_token_ids),
        options.include_stop_str_in_output,
    )
    return Plan(
        model,
        options,
        [prompt for prompt in prompts for _ in range(options.n)],
        choices,
        sum(len(prompt.ids) for prompt in prompts),
        rules,
        top_logprobs,
        constraint,
        turn,
    )


# An application sends the same stops each time, and every token is checked against them.
@lru_cache(maxsize=64)
def _text_rules(
    silent_ids: frozenset[int], stops: tuple[str, ...], stop_ids: frozenset[int], include_stop: bool
) -> TextRules:
    return TextRules(silent_ids, Markers(stops), stop_ids, include_stop)


def _holdable(sampling: Sampling, options: Options, logprobs_a_step: int) -> Sampling:
    """A caller who set no limit on tokens gets the highest one that we can hold a reply of."""
    most = limits.MAX_HELD_LOGPROBS // logprobs_a_step
    if sampling.max_tokens > most and (options.max_completion_tokens or options.max_tokens):
        raise invalid(
            "max_tokens",
            f"a reply that is sent whole holds at most {limits.MAX_HELD_LOGPROBS} logprobs, "
            f"which is {most} tokens a choice here. Ask for fewer, or stream without 'audit_first'",
        )
    return replace(sampling, max_tokens=min(sampling.max_tokens, most))


def _fresh_seed() -> int:
    return secrets.randbits(63)
