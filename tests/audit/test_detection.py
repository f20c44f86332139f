"""A small, seeded run of the detection benchmark: real engines, real cheats, the real policy."""

import random
import statistics
from functools import partial
from pathlib import Path

import pytest

from scripts.benchmarks.detection.cheats import AT_ONCE, TARGETS, Cheater, cheat_pool
from scripts.benchmarks.detection.detectors import spellproof
from scripts.benchmarks.detection.honest import Run
from scripts.benchmarks.detection.hostile import HOSTILE, unluckiest
from scripts.benchmarks.detection.pools import Response
from scripts.benchmarks.detection.strikes import nearest_to_a_strike, tokens_to_strike
from scripts.benchmarks.detection.traffic import Traffic
from spellproof.audit.auditor import judge
from spellproof.audit.examination import Examination
from spellproof.audit.transcript_file import read_transcripts
from spellproof.audit.verdict import Check, Outcome

pytestmark = pytest.mark.model

RECORDINGS = Path(__file__).parents[1] / "data" / "transcripts"

chat = partial(Traffic.ordinary, most=32)


def in_turn(*kinds):
    turns = iter(kinds)
    return lambda traffic: next(turns)(traffic), len(kinds)


@pytest.fixture(scope="module")
def honest(lab):
    kinds = (Traffic.one_token, Traffic.any_temperature, Traffic.other_script, Traffic.loop)
    brief = [lambda traffic, kind=kind: traffic.limited(kind(traffic), 32) for kind in kinds[1:]]
    return Run("honest", *in_turn(kinds[0], *brief, chat, chat, *[Traffic.probe] * 4)).pool(lab)


def test_an_honest_miner_is_not_flagged(honest):
    assert {scored.as_probe.outcome for scored in honest} == {Outcome.PASS}
    assert 0.9 < statistics.median(scored.as_probe.ratio for scored in honest) < 1.15


def test_a_hostile_caller_gets_no_flag(lab, honest):
    pool = Run("hostile", *in_turn(*HOSTILE.values())).pool(lab)
    pool += lab.pool("picked", lambda: [Response(each) for each in unluckiest(honest, each=1)])
    assert nearest_to_a_strike((scored.as_caller for scored in pool), probe=False) == 0


@pytest.mark.parametrize("name", ["int4", "fp8-kv", "int8", "wrong-seed"])
def test_a_cheat_is_struck_within_its_target(lab, honest, name):
    pool = cheat_pool(lab, name, [chat] * 2, probes=3)
    cheaters = {name: Cheater.of(pool, chats=2)}
    if name == "int4":
        true = Cheater.of(honest[1:], chats=5)
        cheaters["int4-callers"] = true._replace(callers=cheaters[name].callers)
        cheaters["int4-sometimes"] = cheaters[name].mixed(0.1, true)
    rng = random.Random(0)
    for each, cheater in cheaters.items():
        tokens = [tokens_to_strike(cheater, spellproof, rng) for _ in range(21)]
        assert statistics.median(tokens) <= TARGETS[each], each


def test_swapped_near_ties_are_flagged_by_their_rate(lab):
    def greedy(traffic):
        return traffic.job(traffic.ask("Tell a long story."), max_tokens=64, temperature=0)

    [scored] = cheat_pool(lab, "near-ties", [greedy])
    assert any("near-ties" in finding.message for finding in scored.as_probe.findings)
    assert scored.readings.claims.own_margin.max() == 0


def test_an_inserted_phrase_is_flagged_in_that_response(lab):
    [scored] = cheat_pool(lab, "inserted-phrase", [AT_ONCE["inserted-phrase"]])
    [finding] = [each for each in scored.as_caller.findings if each.check is Check.SAMPLER]
    assert scored.first_false in finding.positions


@pytest.mark.parametrize("path", sorted(RECORDINGS.glob("*.gz")), ids=lambda path: path.name)
def test_a_recording_of_a_real_engine_gets_its_verdict(lab, path):
    _, transcript = next(read_transcripts(path, lab.release))
    examination = Examination(lab.auditor.reference, transcript)
    verdict = judge(transcript, examination, lab.release, lab.calibration, probe=True)
    assert verdict.outcome is (Outcome.PASS if path.name.startswith("honest") else Outcome.SUSPECT)
