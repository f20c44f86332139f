"""Constrained replies over real links."""

from msgspec.structs import replace

from spellproof.soak.scripted import ScriptedEngine
from tests.validator.rig import prove, rig, scripted

WORDS = {"type": "array", "items": {"enum": ["oak", "elm"]}, "minItems": 6, "maxItems": 6}
ASKED = {
    "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": WORDS}},
    "max_tokens": 99,
}


class Quitter(ScriptedEngine):
    """Ends a new job after three tokens."""

    def token_ids(self, job):
        return list(super().token_ids(job))[: None if job.resumed_ids else 3]


async def test_constrained_reply_continues_on_another_miner(tmp_path):
    async with rig(tmp_path / "whole", scripted()) as network:
        whole = await network.text(**ASKED)
    async with rig(tmp_path / "broken", scripted(kind=Quitter), scripted(kind=Quitter)) as network:
        assert await network.text(**ASKED) == whole
        assert network.misses() == ["ended_early"]


async def test_constrained_reply_is_not_resumed_where_the_grammar_would_restart(tmp_path):
    engines = [scripted(kind=Quitter) for _ in range(2)]
    for engine in engines:
        engine.capacity = replace(engine.capacity, resumes=False)
    async with rig(tmp_path, *engines, failover_seconds=0) as network:
        assert (await network.ask(**ASKED))["error"]["code"] == "miners_unavailable"
        assert network.misses() == ["ended_early"]


async def test_miner_that_declares_no_masks_is_sent_no_grammar(tmp_path):
    engine = scripted()
    engine.capacity = replace(engine.capacity, constrains=False)
    async with rig(tmp_path, engine, queue_seconds=0) as network:
        assert "cannot follow a schema" in (await network.ask(**ASKED))["error"]["message"]
        assert network.misses() == []


async def test_job_that_breaks_its_grammar_is_audited_and_neither_paid_nor_billed(tmp_path):
    async with rig(tmp_path, scripted('["oak", "ash"]'), start=False, audit_rate=1e-9) as network:
        prove(network.database, network.miners[0].identity.address, passes=300)
        await network.start()
        assert (await network.ask(**ASKED))["error"]["code"] == "schema_violated"
        assert [row.earned for row in network.rows("work")] == [0]
        assert [row.cost for row in network.rows("usage")] == [0]
        assert network.audit_all() == 1
