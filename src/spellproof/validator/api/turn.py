"""From a chat's fields to the template's variables, and to the rules for reading its reply."""

from msgspec import Struct

from spellproof.protocol.lark import Thinking
from spellproof.validator.api.body import Fields, convert, invalid
from spellproof.validator.api.model import ServedModel
from spellproof.validator.api.tools import Offer
from spellproof.validator.api.unsupported import unsupported
from spellproof.validator.text.template import ChatTemplate
from spellproof.validator.text.turn import TurnRules

# Enough for a reasoning tag and the line breaks after it, were each byte a token.
_TAIL_TOKENS = 32


class _Request(Struct):
    chat_template_kwargs: Fields = {}
    reasoning_effort: str | None = None


def template_variables(fields: Fields, offer: Offer, template: ChatTemplate | None) -> Fields:
    request = convert(fields, _Request)
    if template is None:
        return {}
    if taken := template.reserved.intersection(request.chat_template_kwargs):
        raise invalid("chat_template_kwargs", f"{min(taken)!r} is set by the server")
    variables: Fields = {"tools": offer.shown} if offer.shown else {}
    if effort := request.reasoning_effort:
        if effort != "none" and "reasoning_effort" not in template.source:
            raise unsupported("reasoning_effort", ("none",))
        variables |= {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    return variables | request.chat_template_kwargs


def thinking_after(prompt_ids: list[int], model: ServedModel) -> Thinking:
    """A template may open the reasoning itself, or open and close it to ask for none."""
    if not model.prompter.dialect.reasons:
        return Thinking.NO
    opening, closing = model.release.grammar.reasoning_tags
    tail = b"".join(model.vocabulary.spellings[i] for i in prompt_ids[-_TAIL_TOKENS:]).rstrip()
    if tail.endswith(opening.encode()):
        return Thinking.YES
    may_open = model.prompter.dialect.volunteers and not tail.endswith(closing.encode())
    return Thinking.MAYBE if may_open else Thinking.NO


def turn_rules(offer: Offer, thinking: Thinking, model: ServedModel) -> TurnRules | None:
    """None if the reply can only be an answer, which then takes the plain path."""
    if thinking is Thinking.NO and not offer.callable:
        return None
    calls = model.prompter.dialect.calls if offer.callable else None
    tags = model.release.grammar.reasoning_tags
    return TurnRules(thinking, tags, calls, offer.callable, offer.parallel)
