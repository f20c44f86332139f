"""Soaks of a real gateway, with scripted miners and audits, as a running validator."""

import asyncio
import contextlib
import io
import json

import pytest
from rich.console import Console

from spellproof.host.listener import LOOPBACK, bind
from spellproof.host.program import in_background
from spellproof.protocol.faults import SetupError
from spellproof.soak import records, watch
from spellproof.soak.live import LiveView
from spellproof.soak.replay import replay
from spellproof.soak.report import write_report
from spellproof.soak.run import run_soak
from spellproof.soak.settings import SoakSettings
from spellproof.soak.traffic import KINDS, SCRIPTS
from spellproof.validator.daemon import url_of
from spellproof.validator.store import schema
from spellproof.validator.store.work import read_work
from spellproof.validator.text import assembler, holdback
from tests.validator.operator.side import OPERATOR_KEY, Misspeller, operator_side
from tests.validator.rig import KEY, model, rig, scripted, spell, until

QUICK_KINDS = ",".join(KINDS.keys() - {"own", "slow-reader", "json"})
PROSE = f"{' '.join(SCRIPTS)} and then the rest, as on a sea."


@pytest.fixture(autouse=True)
def quick_looks(monkeypatch):
    monkeypatch.setattr(watch, "LOOK_SECONDS", 0.05)


class Bench:
    def __init__(self, r, folder, operator_url) -> None:
        self.rig, self.out = r, folder / "out"
        self.screen, self.stopping = io.StringIO(), asyncio.Event()
        self.view = LiveView(Console(file=self.screen))
        (release := folder / "release.json").write_text(model().release.model_dump_json())
        self.settings = {"url": f"{r.url}/v1", "api_key": KEY, "release": release}
        self.settings |= {"operator_url": operator_url, "operator_key": OPERATOR_KEY}
        self.settings |= {"traffic": QUICK_KINDS, "pause": 0, "longest_prompt": 200}

    def has_recorded(self, texts) -> bool:
        written = "".join(file.read_text() for file in self.out.glob("*.jsonl"))
        return all(text in written for text in texts)

    async def soak(self, *until_recorded: str, **settings):
        """With `until_recorded`, the soak is interrupted once its records hold those texts."""

        async def interrupt():
            while not self.has_recorded(until_recorded):  # noqa: ASYNC110
                await asyncio.sleep(0.1)
            self.stopping.set()

        given = SoakSettings(
            **self.settings | {"duration": 120 if until_recorded else 1} | settings
        )
        async with in_background(*([interrupt()] if until_recorded else [])):
            tally = await run_soak(given, self.out, self.view, self.stopping)
        return write_report(tally, self.out)[0]


@contextlib.asynccontextmanager
async def bench(folder, *engines, **settings):
    async with rig(folder / "validator", *engines, audit_rate=1, **settings) as r:

        async def audit():
            while True:  # noqa: ASYNC110
                await asyncio.sleep(0.001 if r.worker.audit_next() else 0.02)

        operator_url, _ = await operator_side(r)
        await until(lambda: len(r.rows("miners")) == len(engines))
        async with in_background(audit()):
            yield Bench(r, folder, operator_url)


async def test_an_honest_network_passes_on_every_kind_of_traffic(tmp_path):
    kinds = [f'"kind":"{kind}"' for kind in QUICK_KINDS.split(",")]
    async with bench(tmp_path, scripted(PROSE, pace=500), scripted(pace=500)) as b:
        summary = await b.soak(*kinds, '"ending":"cancelled"', '"outcome":"pass"', callers=4)
    assert summary.failures == []
    assert summary.traffic.keys() == set(QUICK_KINDS.split(","))
    assert summary.checked >= summary.endings["answered"] > 10
    assert (summary.ending, summary.status) == ("interrupted", 3)


async def test_a_finished_soak_writes_its_summary_and_keeps_no_key(tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("My own prompt\n")
    async with bench(tmp_path, scripted()) as b:
        summary = await b.soak(prompts=prompts, traffic="own")
        asked = b.rig.database.read(read_work, schema.work.c.reply.is_not(None))
    assert {"My own prompt" in spell(each.content.job.prompt_ids) for each in asked} == {True}
    written = json.loads((b.out / "summary.json").read_text())
    assert summary.status == 0
    assert written["requests"] > 0
    assert written["soft_misses"] == {}
    assert written["false_strikes"] == written["text_mismatches"] == 0
    assert written["cheats_not_convicted"] == 0
    for file in b.out.iterdir():
        assert file.stat().st_mode & 0o077 == 0
        assert KEY not in file.read_text()
        assert OPERATOR_KEY not in file.read_text()


async def test_constrained_replies_pass(tmp_path):
    async with bench(tmp_path, scripted()) as b:
        summary = await b.soak('"visit":8,', traffic="json")
    assert summary.failures == []
    assert summary.checked >= 6


def decode_each_token_alone(monkeypatch):
    whole = assembler.utf_8_decode
    monkeypatch.setattr(assembler, "utf_8_decode", lambda data, how, _: whole(data, how, True))


def hold_nothing_back(monkeypatch):
    monkeypatch.setattr(holdback.Markers, "undecided_from", lambda self, text: len(text))


@pytest.mark.parametrize("plant", [decode_each_token_alone, hold_nothing_back])
async def test_a_fault_planted_in_the_text_path_fails_the_soak(tmp_path, monkeypatch, plant):
    plant(monkeypatch)
    async with bench(tmp_path, scripted(PROSE)) as b:
        summary = await b.soak("the text is not what the tokens spell")
    assert summary.text_mismatches
    assert summary.status == 1


async def test_a_miss_is_written_with_its_bytes_and_a_replay_reproduces_it(tmp_path, monkeypatch):
    engine = scripted("One two three four five", Misspeller)
    async with bench(tmp_path, engine, failover_seconds=0) as b:
        summary = await b.soak('"number":1,', traffic="chat", callers=1)
        first = next(records.read(b.out, records.MISSES))
        assert (first.miner, first.reason, first.cause) == ("miner-0", "misspelled", "unexplained")
        assert bytes.fromhex(first.around.sent.hex) == engine.forgery
        assert [bytes.fromhex(each.hex) for each in first.around.before][-1] == b" three"
        assert summary.status == 1

        monkeypatch.setenv("SPELLPROOF_API_KEY", KEY)
        assert await replay(b.out, 1, 1, b.view, asyncio.Event()) == 1
        assert "before the fault are the same.\nReproduced: misspelled" in b.screen.getvalue()
        engine.forgery = b" four"
        assert await replay(b.out, 1, 2, b.view, asyncio.Event()) == 0
        assert b.screen.getvalue().endswith("Not reproduced.\n")
        with pytest.raises(SetupError, match="has no miss 99"):
            await replay(b.out, 99, 1, b.view, asyncio.Event())


async def test_with_only_an_api_key_misses_are_read_from_receipts(tmp_path):
    async with bench(tmp_path, scripted(PROSE, Misspeller), scripted(PROSE)) as b:
        summary = await b.soak('"number":1,', operator_url=None)
    assert summary.unexplained_soft_misses.keys() == {"misspelled"}
    assert (summary.text_mismatches, summary.verdicts) == (0, {})
    assert "not seen" in (b.out / "report.html").read_text()


@pytest.mark.parametrize(("named", "false_strikes"), [("none", 1), ("miner-1", 0)])
async def test_a_strike_is_false_unless_the_miner_is_named_a_cheat(tmp_path, named, false_strikes):
    async with bench(tmp_path, scripted(), scripted()) as b:
        b.rig.auditor.cheats.add(b.rig.miners[1].identity.address)
        summary = await b.soak('"status":"quarantined"', cheats=named)
    assert (summary.false_strikes, summary.cheats_not_convicted) == (false_strikes, 0)
    assert len(summary.failures) == false_strikes


@pytest.mark.parametrize(("named", "explained"), [("miner-0", True), ("none", False)])
async def test_a_broken_schema_is_explained_only_by_a_cheat(tmp_path, named, explained):
    async with bench(tmp_path, scripted("This is no JSON.")) as b:
        summary = await b.soak("schema_violated", traffic="json", cheats=named)
    assert ("schema_violated" in summary.explained_errors) == explained
    assert ("schema_violated" in summary.unexplained_errors) != explained


async def test_a_cheat_that_the_audit_passes_fails_the_soak(tmp_path):
    async with bench(tmp_path, scripted()) as b:
        summary = await b.soak(cheats="miner-0", settle_seconds=0.2)
    assert (summary.cheats_not_convicted, summary.status) == (1, 1)


async def test_a_network_with_no_ready_miner_fails_the_soak(tmp_path):
    async with bench(tmp_path) as b:
        summary = await b.soak(start_seconds=0.3)
    assert summary.failures == ["the network never became healthy"]


async def test_a_wrong_target_is_refused_with_the_cause_and_leaves_no_records(tmp_path):
    other = model().release.model_copy(update={"dtype": "float16"})
    (tmp_path / "other.json").write_text(other.model_dump_json())
    async with bench(tmp_path, scripted()) as b:
        with bind(LOOPBACK, 0) as deaf:
            for settings, complaint in (
                ({"api_key": "wrong"}, "/v1/models refuses the key"),
                ({"operator_key": "wrong"}, "/status refuses the key"),
                ({"operator_url": b.rig.url}, "does not answer as a Spellproof validator"),
                ({"url": url_of(deaf)}, "cannot reach"),
                ({"served_name": "x"}, "does not serve x; it has m"),
                ({"release": tmp_path / "other.json"}, "is not a release that"),
                ({"cheats": "nobody"}, "has no miner named nobody"),
            ):
                with pytest.raises(SetupError, match=complaint):
                    await b.soak(**settings)
    assert list(b.out.iterdir()) == []
