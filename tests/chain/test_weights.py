import asyncio
import threading

import pytest
from prometheus_client import CollectorRegistry
from sqlalchemy import insert, update

from spellproof.chain.metagraph import ChainError, OutcomeUnknown
from spellproof.chain.registry import SubnetRegistry
from spellproof.chain.subnet import FRESH_BLOCKS, LAPSE_BLOCKS, MORTAL_BLOCKS
from spellproof.validator.gateway.recorder import Recorder
from spellproof.validator.policy.pay import Tally
from spellproof.validator.store import epochs, postings, schema
from spellproof.validator.store.database import Database
from spellproof.validator.weights import WeightSetter
from tests.validator.rig import until

FULL = 65535


class Bench:
    """UID 0 is the validator, and 1 and 2 are miners a and b."""

    def __init__(self, chain, state, url=None) -> None:
        self.chain, self.state, self.database = chain, state, Database.open(state, url)
        chain.register("us", permit=True)
        chain.register("a")
        chain.register("b", "ed25519")

    def settle(self, *pay: tuple[str, int]) -> None:
        """An epoch in which each line is on a release of its own."""

        def write(db):
            epoch = epochs.open_epoch(db, 0)
            for release, (name, paid) in enumerate(pay):
                miner, tally = self.chain.key(name).address, Tally(1, 0, paid, 0, 0)
                line = epochs.Line(epoch, miner, str(release), tally, paid, 0)
                db.execute(insert(schema.ledger).values(line.columns()))
            db.execute(update(schema.epochs).values(closed_at=1, settled_at=1))

        self.database.write(write)

    def gateway(self) -> WeightSetter:
        registry = SubnetRegistry(self.chain.subnet("us"), self.state)
        recorder = Recorder(self.database, retention_seconds=0, on_commit=len)
        return WeightSetter(registry, recorder, 3, CollectorRegistry())

    async def round(self) -> None:
        """Each is a new gateway's first, so nothing can rest on memory."""
        await self.gateway().round()

    @property
    def waiting(self) -> list[int]:
        return list(self.database.read(postings.read_outbox).waiting)


@pytest.fixture
def bench(chain, tmp_path):
    return Bench(chain, tmp_path)


def drop_connection():
    raise ConnectionResetError("the connection dropped")


async def test_gateways_that_race_set_each_epoch_once(chain, tmp_path, database_url):
    bench = Bench(chain, tmp_path, database_url)
    chain.storage["WeightsSetRateLimit"] = 0  # so the chain would accept a repeat
    gateways = [bench.gateway() for _ in range(4)]
    for pay in ([("a", 30), ("b", 50), ("a", 20)], [("a", 10), ("b", 30)]):
        bench.settle(*pay)
        for _ in range(2):
            await asyncio.gather(*(gateway.round() for gateway in gateways))
    assert chain.weights == [{1: FULL, 2: FULL}, {1: FULL // 3, 2: FULL}]
    assert (chain.included[0][1]["version_key"], chain.period) == (3, MORTAL_BLOCKS)
    assert bench.waiting == []
    bench.database.close()


async def test_unsettled_epoch_asks_nothing_of_the_chain(bench, chain):
    gateway = bench.gateway()
    await gateway.round()
    assert (chain.connections, chain.included) == (1, [])


async def test_epochs_held_up_by_the_rate_limit_are_summed(bench, chain):
    for pay in (("a", 7), ("a", 10), ("b", 30)):
        bench.settle(pay)
        await bench.round()
    assert bench.waiting == [2, 3]
    chain.block += 100
    await bench.round()
    assert chain.weights == [{1: FULL}, {1: FULL // 3, 2: FULL}]


async def test_epochs_wait_out_a_chain_that_is_down(bench, chain):
    gateway = bench.gateway()
    bench.settle(("a", 5))
    chain.down = True
    with pytest.raises(ChainError, match="down"):
        await gateway.round()
    chain.down = False
    await gateway.round()
    assert chain.weights == [{1: FULL}]


async def test_new_holder_of_a_uid_gets_none_of_the_old_ones_pay(bench, chain):
    bench.settle(("a", 90), ("b", 10))
    gateway = bench.gateway()

    def take_over_at_the_last_moment():
        if bench.database.read(postings.read_outbox).open:
            chain.register("newcomer", uid=1)

    chain.on_connect = take_over_at_the_last_moment
    await gateway.round()
    assert chain.weights == [{2: FULL}]


async def test_pay_follows_a_hotkey_to_its_new_uid(bench, chain):
    bench.settle(("a", 90))
    chain.register("newcomer", uid=1)
    chain.register("a")
    await bench.round()
    assert chain.weights == [{3: FULL}]


@pytest.mark.parametrize("pay", [[], [("a", 0)], [("gone", 5)]])
async def test_epoch_with_nothing_to_pay_withdraws_the_last_weights(bench, chain, pay):
    chain.storage |= {"MinAllowedWeights": 2, "MaxWeightsLimit": FULL // 2}
    bench.settle(*pay)
    await bench.round()
    assert (chain.weights, bench.waiting) == ([{0: FULL}], [])


async def test_weights_whose_answer_was_lost_are_not_sent_again(bench, chain):
    bench.settle(("a", 5))
    chain.after_inclusion = drop_connection
    with pytest.raises(OutcomeUnknown):
        await bench.round()
    chain.block += 1000
    await bench.round()
    await bench.round()
    assert (chain.weights, bench.waiting) == ([{1: FULL}], [])


async def test_weights_that_were_lost_are_sent_again_once_they_cannot_arrive(bench, chain):
    bench.settle(("a", 5))
    chain.before_inclusion = drop_connection
    with pytest.raises(OutcomeUnknown):
        await bench.round()
    chain.before_inclusion = lambda: None
    for blocks, expected in ((LAPSE_BLOCKS, []), (1, [{1: FULL}])):
        chain.block += blocks
        await bench.round()
        await bench.round()
        assert chain.weights == expected


async def test_gateway_that_froze_does_not_send_what_another_took_over(bench, chain):
    chain.storage["WeightsSetRateLimit"] = 0
    bench.settle(("a", 5))
    frozen, thaw = threading.Event(), threading.Event()

    def freeze():
        if bench.database.read(postings.read_outbox).open and not frozen.is_set():
            frozen.set()
            thaw.wait()

    chain.on_connect = freeze
    sleeper = asyncio.create_task(bench.round())
    await until(frozen.is_set)  # so the loop runs on, and below the store is free
    chain.block += max(LAPSE_BLOCKS, FRESH_BLOCKS) + 1
    await bench.round()
    await bench.round()
    thaw.set()
    with pytest.raises(ChainError, match="far from block"):
        await sleeper
    assert (chain.weights, bench.waiting) == ([{1: FULL}], [])


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda chain: chain.storage.update(MinAllowedWeights=2), "at least 2 weights"),
        (lambda chain: setattr(chain, "refusal", "IncorrectWeightVersionKey"), "VersionKey"),
        (lambda chain: chain.register("us", uid=0), "no validator permit"),
        (lambda chain: chain.register("usurper", uid=0), "not registered"),
    ],
)
async def test_refusal_names_its_cause_and_loses_no_epoch(bench, chain, spoil, cause):
    bench.settle(("a", 5))
    spoil(chain)
    with pytest.raises(ChainError, match=cause):
        await bench.round()
    chain.refusal = None
    chain.register("us", uid=0, permit=True)
    bench.settle(("b", 5))
    await bench.round()
    assert chain.weights == [{1: FULL, 2: FULL}]


async def test_subnet_with_commit_reveal_gets_one_commit(bench, chain):
    chain.storage["CommitRevealWeightsEnabled"] = True
    bench.settle(("a", 5))
    await bench.round()
    chain.block += 1000
    await bench.round()
    assert [call for call, _ in chain.included] == ["commit_timelocked_mechanism_weights"]
