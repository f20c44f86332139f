import asyncio
import threading

import pytest

from spellproof.chain import publishing, registry, subnet
from spellproof.chain.publishing import keep_published
from spellproof.chain.registry import SubnetRegistry
from spellproof.chain.subnet import Subnet
from spellproof.host.program import in_background
from spellproof.miner.settings import MinerSettings
from spellproof.protocol.faults import SetupError
from tests.chain.fake import SERVING_RATE_LIMIT, URL, axon
from tests.validator.rig import until


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(registry, "REFRESH_SECONDS", 0)
    monkeypatch.setattr(publishing, "RETRY_SECONDS", 0.02)


def test_members_are_permitted_validators_and_miners_with_public_endpoints(chain, tmp_path):
    chain.register("us", permit=True, stake=900, axon=axon("11.0.0.9"))
    validator = chain.register("validator", "ed25519", permit=True, stake=500)
    chain.register("no permit", stake=800)
    staked = chain.register("little stake", permit=True, stake=499, axon=axon("11.0.0.1", 443))
    six = chain.register("six", axon=axon("2a00::1"))
    for ip in ("127.0.0.1", "10.0.0.1", "169.254.0.1", "::ffff:10.0.0.1", "fe80::1"):
        chain.register(ip, axon=axon(ip))
    chain.register("no port", axon=axon("11.0.0.2", 0))
    members = SubnetRegistry(chain.subnet("us"), tmp_path, least_stake=500).read()
    assert [(v.name, v.address) for v in members.validators] == [
        (validator.ss58, validator.address)
    ]
    assert [(m.address, m.url.host, m.url.port) for m in members.miners] == [
        (staked.address, "11.0.0.1", 443),
        (six.address, "[2a00::1]", 8091),
    ]


async def test_uid_that_changes_hands_is_another_member(chain, tmp_path):
    chain.register("old", axon=axon("11.0.0.1"))
    members = SubnetRegistry(chain.subnet("us"), tmp_path)
    new = chain.register("new", uid=0, axon=axon("11.0.0.1"))
    await until(lambda: [miner.address for miner in members.read().miners] == [new.address])


async def test_members_outlast_an_outage_and_a_restart_within_it(chain, tmp_path, caplog):
    chain.register("miner", axon=axon("2a00::1"))
    first = SubnetRegistry(chain.subnet("us"), tmp_path)
    chain.down, before = True, first.read()
    await until(lambda: first.read() == before and chain.connections > 5)
    assert caplog.text.count("the node is down") == 1
    second = SubnetRegistry(chain.subnet("us"), tmp_path)
    assert second.read() == before
    chain.register("another", axon=axon("11.0.0.2"))
    chain.down = False
    await until(lambda: len(second.read().miners) == 2)


async def test_node_that_is_behind_undoes_nothing(chain, tmp_path, caplog):
    chain.register("miner", axon=axon("11.0.0.1"))
    members = SubnetRegistry(chain.subnet("us"), tmp_path)
    chain.block, chain.slots = 5, []
    await until(lambda: members.read() and "is behind" in caplog.text)
    assert len(members.read().miners) == 1


async def test_read_does_not_wait_for_a_node_that_hangs(chain, tmp_path):
    members, answer = SubnetRegistry(chain.subnet("us"), tmp_path), threading.Event()
    chain.register("miner", axon=axon("11.0.0.1"))
    chain.on_connect = lambda: answer.wait() and None
    await until(lambda: members.read() and chain.connections == 2)
    assert members.read().miners == ()
    answer.set()
    await until(lambda: members.read().miners)


def test_first_start_says_why_it_cannot_read_the_subnet(chain, tmp_path, monkeypatch):
    with pytest.raises(SetupError, match="has no subnet 8"):
        SubnetRegistry(Subnet(URL, 8, chain.key("us")), tmp_path)
    monkeypatch.setattr(subnet, "READ_SECONDS", 0.01)
    chain.on_connect = lambda: 60
    with pytest.raises(SetupError, match=r"cannot read subnet 7: no answer within 0\.01 s"):
        SubnetRegistry(chain.subnet("us"), tmp_path)


async def test_endpoint_is_published_once_and_again_when_the_rate_limit_allows(
    chain, tmp_path, caplog
):
    chain.register("miner")
    members = SubnetRegistry(chain.subnet("miner"), tmp_path)

    def published():
        members.read()
        return members.subnet.us(members.metagraph).endpoint

    async with in_background(keep_published(members, "11.0.0.1:8091")):
        await until(lambda: published() == "11.0.0.1:8091")
    chain.block += SERVING_RATE_LIMIT
    async with in_background(keep_published(members, "11.0.0.1:8091")):
        await asyncio.sleep(0.1)
    assert len(chain.included) == 1

    await asyncio.wrap_future(members.subnet.publish("11.0.0.2:1"))
    caplog.clear()
    async with in_background(keep_published(members, "[2a00::1]:9")):
        await until(lambda: published() and "ServingRateLimitExceeded" in caplog.text)
        chain.block += SERVING_RATE_LIMIT
        await until(lambda: published() == "[2a00::1]:9")


@pytest.mark.parametrize(
    ("name", "cause"), [("stranger", "is not registered"), ("miner", "set --public-endpoint")]
)
async def test_miner_that_cannot_be_found_is_told_why(chain, tmp_path, caplog, name, cause):
    chain.register("miner")
    async with in_background(keep_published(SubnetRegistry(chain.subnet(name), tmp_path), None)):
        await until(lambda: cause in caplog.text)


def test_miner_publishes_no_endpoint_that_validators_would_ignore(tmp_path):
    with pytest.raises(SetupError, match=r"192\.168\.0\.2 is not a public address"):
        MinerSettings.load(state=tmp_path, public_endpoint="192.168.0.2:8091")
