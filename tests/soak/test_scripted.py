import asyncio

from spellproof.protocol import evidence
from spellproof.soak.scripted import ScriptedEngine
from tests.miner.validator import RELEASE, VOCABULARY, job


async def ids(asked, **options) -> list[int]:
    tokens = [t async for t in ScriptedEngine(RELEASE, VOCABULARY, **options).generate(asked)]
    assert all(evidence.is_well_formed(token.evidence, 256) for token in tokens)
    assert all(token.spelling == bytes([token.id]) for token in tokens)
    return [token.id for token in tokens]


async def test_tokens_follow_from_the_prompt_the_seed_and_the_position():
    whole = await ids(job(max_tokens=500))
    assert len(whole) == 500
    assert await ids(job(resumed=whole[:7], max_tokens=20)) == whole[7:20]
    assert whole[:8] not in (await ids(job(seed=2)), await ids(job(prompt=[1])))


async def test_a_script_is_followed_by_the_end_of_the_turn_unless_a_limit_comes_first():
    assert await ids(job(), script=[4, 5, 6]) == [4, 5, 6, 0]
    assert await ids(job(resumed=[4], max_tokens=2), script=[4, 5, 6]) == [5]
    assert await ids(job(stop_token_ids=(6,)), script=lambda job: job.prompt_ids) == [5, 6]


async def test_the_pace_is_never_exceeded():
    start = asyncio.get_running_loop().time()
    await ids(job(max_tokens=11), pace=100)
    assert asyncio.get_running_loop().time() - start >= 0.1
