"""Constrained replies of the real engine, under the real audit."""

import asyncio

import openai
import pydantic
import pytest
from msgspec.structs import replace

from spellproof.audit.verdict import Check, Outcome
from spellproof.protocol.evidence import BARRED
from spellproof.protocol.grammar import Grammars
from spellproof.protocol.job import Job
from spellproof.protocol.lark import Lark
from spellproof.protocol.sampling import Sampling
from spellproof.soak.cheats import CHEATS, Rig
from spellproof.validator.gateway.offering import Offering
from spellproof.validator.worker import Worker
from tests.audit.forge import first
from tests.validator.api.dialects import TEMPLATES, under
from tests.validator.rig import KEY, model, rig

pytestmark = pytest.mark.model

SCHEMA = {
    "type": "object",
    "properties": {"kind": {"enum": ["cat", "dog"]}, "story": {"type": "string"}},
    "required": ["kind", "story"],
}
# Its second character takes more work to mask than a validator allows.
TOO_HARD = {"type": "string", "pattern": "[a-m].{40}[n-z]$"}


@pytest.fixture(scope="module")
def job(release, vocabulary):
    def job(schema=SCHEMA, resumed_ids=(), **settings):
        lark = Lark(Grammars(vocabulary.tokenizer_json, release))
        settings = {"max_tokens": 20, "temperature": 0, "seed": 3} | settings
        sampling = Sampling(grammar=lark.grammar(lark.json(schema)), **settings)
        prompt_ids = [1, 4093, 198, 31530, 549, 563, 253, 6178, 30, 2, 198, 1, 520, 9531, 198]
        return Job(id="", prompt_ids=prompt_ids, resumed_ids=[*resumed_ids], sampling=sampling)

    return job


@pytest.fixture(scope="module")
def honest(lab, job):
    jobs = {
        "greedy": job(),
        "sampled": job(temperature=1.2, top_p=0.9, top_k=40),
        # A barred token that the prompt holds must stay barred under any penalty.
        "penalised": job({"type": "boolean"}, repetition_penalty=0.01, logit_bias={30: 100}),
        "resumed": job(resumed_ids=[107, 18], max_tokens=10),
        "given up": job(TOO_HARD, max_tokens=6),
    }
    responses = lab.serve(Rig.engine, list(jobs.values()))
    return {name: each.transcript for name, each in zip(jobs, responses, strict=True)}


@pytest.mark.parametrize("name", ["greedy", "sampled", "penalised", "resumed", "given up"])
def test_honest_constrained_reply_passes(auditor, honest, name):
    verdict = auditor.audit(honest[name], probe=True)
    assert (verdict.outcome, verdict.findings) == (Outcome.PASS, ())


def test_the_screen_reads_a_constrained_reply_under_its_masks(auditor, honest):
    transcripts = [honest[name] for name in ("greedy", "sampled", "resumed")]
    assert any(auditor.screen(transcripts))
    free = [replace(each, sampling=replace(each.sampling, grammar="")) for each in transcripts]
    assert not any(auditor.screen([*free, honest["given up"]]))


def test_only_positions_with_a_full_list_count_as_evidence(auditor, honest, vocabulary):
    transcript = honest["greedy"]
    text = b"".join(vocabulary.spellings[i] for i in transcript.token_ids)
    assert text.replace(b" ", b"").startswith((b'{"kind":"cat"', b'{"kind":"dog"'))
    full = sum(BARRED not in row for row in transcript.top_logprobs)
    assert 0 < auditor.audit(transcript, probe=True).tokens == full < len(transcript.token_ids)


def test_miner_that_ignores_the_grammar_is_caught(lab, auditor, job):
    [(transcript, _)] = lab.serve(CHEATS["no-grammar"].build, [job(max_tokens=2)])
    verdict = auditor.audit(transcript, probe=False)
    assert (verdict.outcome, verdict.flagrant) == (Outcome.SUSPECT, True)
    assert "which the grammar bars" in verdict.findings[0].message


def test_allowed_token_that_lost_the_draw_is_caught_where_few_are_allowed(auditor, honest):
    true = first(honest["greedy"], 1)
    worst = sum(logprob > BARRED for logprob in true.top_logprobs[0]) - 1
    forced = replace(
        true, token_ids=[true.top_ids[0][worst]], token_logprobs=[true.top_logprobs[0][worst]]
    )
    assert [each.check for each in auditor.audit(forced, probe=True).findings] == [Check.SAMPLER]


def test_cheaper_model_is_caught_under_a_grammar(lab, auditor, job):
    [(transcript, _)] = lab.serve(
        CHEATS["skipped-layer"].build, [job({"type": "string"}, max_tokens=8)]
    )
    assert Check.FINGERPRINT in [
        each.check for each in auditor.audit(transcript, probe=True).findings
    ]


class Weather(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=12)


async def test_tool_loop_runs_with_a_forced_call_and_passes_its_audits(lab, auditor, tmp_path):
    async with (
        rig(
            tmp_path,
            lab.rig.engine(),
            start=False,
            audit_rate=1,
            stall_seconds=120,
            slowest_output=0.01,
        ) as network,
    ):
        network.offerings = [Offering(network.settings, under(model(), TEMPLATES["hermes"]))]
        network.worker = Worker(network.database, lab.release, auditor)
        await network.start()
        messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
        asked = {"model": "m", "temperature": 0, "tools": [openai.pydantic_function_tool(Weather)]}
        async with openai.AsyncOpenAI(base_url=f"{network.url}/v1", api_key=KEY) as client:
            named = {"type": "function", "function": {"name": "Weather"}}
            reply = await client.chat.completions.parse(
                messages=messages, tool_choice=named, **asked
            )
            [call] = reply.choices[0].message.tool_calls
            assert call.function.parsed_arguments == Weather(city="Oslo")
            result = {"role": "tool", "tool_call_id": call.id, "content": "Snow."}
            messages += [reply.choices[0].message, result]
            reply = await client.chat.completions.create(messages=messages, max_tokens=4, **asked)
            assert reply.choices[0].message.content
        assert await asyncio.to_thread(network.audit_all) == 2
        assert {row.kind for row in network.rows("events")} == {"pass"}
