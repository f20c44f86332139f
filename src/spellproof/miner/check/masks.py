"""Does the engine mask as the release says? Its top logprobs show the mask, with no model."""

from contextlib import aclosing

from msgspec.structs import replace

from spellproof.audit.trial_jobs import plain_tokenizer
from spellproof.host.checkpoint import Checkpoint
from spellproof.miner.check.rehearsal import Generate
from spellproof.miner.check.standard import Standard
from spellproof.miner.engine import EngineError
from spellproof.miner.fitness import Fitness, Stage
from spellproof.protocol import evidence
from spellproof.protocol.grammar import Cursor, Grammars, barred
from spellproof.protocol.job import Job, Token
from spellproof.protocol.lark import Lark
from spellproof.protocol.release import Release
from spellproof.protocol.sampling import Sampling

_QUESTION = "Give the harbour's state as JSON.\n"
_REPLY_TOKENS = 20
# Most of its positions allow under twenty tokens, so their whole mask is listed.
_SCHEMA = {
    "type": "object",
    "properties": {"open": {"type": "boolean"}, "note": {"type": "string", "maxLength": 12}},
    "required": ["open", "note"],
    "additionalProperties": False,
}

_BACKEND = "start vLLM with --structured-outputs-config.backend guidance, and {}"
_DELAY = "start vLLM without --reasoning-parser, as a job's grammar covers the reasoning too"


async def with_masks(fitness: Fitness, generate: Generate, standard: Standard) -> Fitness:
    """An engine that masks differently can still serve every request that has no grammar."""
    if not fitness.passes:
        return fitness
    masks = await compare_masks(generate, standard.checkpoint, standard.release)
    summary = fitness.summary + ("" if masks.agrees else ", with no JSON output or forced calls")
    return replace(
        fitness, constrains=masks.agrees, summary=summary, stages=(*fitness.stages, masks)
    )


async def compare_masks(generate: Generate, checkpoint: Checkpoint, release: Release) -> Stage:
    grammars = Grammars(checkpoint.vocabulary(release).tokenizer_json, release)
    try:
        grammars.load()
    except ValueError as error:
        return Stage("masks", False, f"this release can follow no grammar: {error}")
    opening, closing = release.grammar.reasoning_tags
    lark, tokenizer = Lark(grammars), plain_tokenizer(checkpoint.folder)
    answer, positions = lark.json(_SCHEMA), 0
    for prompt, grammar, cause in (
        (_QUESTION, lark.grammar(answer), _BACKEND.format(release.grammar.backend)),
        (_QUESTION + opening, lark.grammar(f"{lark.tag(closing)} {answer}"), _DELAY),
    ):
        sampling = Sampling(max_tokens=_REPLY_TOKENS, temperature=0, seed=1, grammar=grammar)
        job = Job(id="", prompt_ids=tokenizer.encode(prompt).ids, sampling=sampling)
        cursor = grammars.cursor(grammar, strict=True)
        try:
            async with aclosing(generate(job)) as tokens:
                async for token in tokens:
                    if difference := _difference(token, cursor, release):
                        return Stage("masks", False, f"after {prompt!r}, {difference}", cause)
                    cursor.advance(token.id)
                    positions += 1
        except EngineError as error:
            return Stage("masks", False, f"a job with a grammar failed: {error}", cause)
    return Stage("masks", True, f"{positions} masks are the release's, from the first token on")


def _difference(token: Token, cursor: Cursor, release: Release) -> str | None:
    [(_, top_ids, top_logprobs)] = evidence.unpack(token.evidence).tolist()
    listed = top_ids[top_logprobs > evidence.BARRED].tolist()
    if stray := [each for each in (token.id, *listed) if not cursor.allows(each)]:
        return f"the engine allows token {stray[0]} where the grammar bars it"
    allowed = int((~barred([cursor.mask], release.vocab_size)).sum())
    if len(listed) < min(allowed, evidence.TOP):
        return f"the engine allows {len(listed)} tokens where the grammar allows {allowed}"
    return None
