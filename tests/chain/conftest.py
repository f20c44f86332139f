"""No test here can reach a real chain, or an address that the fake one lists."""

import pytest

from spellproof.validator.gateway import fleet

bittensor = pytest.importorskip("bittensor", reason="the bittensor extra is not installed")

from tests.chain.fake import FakeChain  # noqa: E402

_current: list[FakeChain] = []


def _substrate(*_, **__) -> FakeChain:
    return _current[0]


def _no_transport(*_, **__):
    raise AssertionError("a test tried to use the SDK's own transport")


# Never undone, as a thread of one test can outlive it. Every network is then the fake one.
bittensor.client.RpcSubstrate = _substrate
bittensor._substrate.SubstrateConnection = _no_transport


@pytest.fixture(autouse=True)
def chain(tmp_path, monkeypatch) -> FakeChain:
    monkeypatch.setenv("BTCLI_TOKEN_SYMBOLS_CACHE", str(tmp_path / "symbols.json"))
    # Native code, which knows the addresses of a public beacon.
    monkeypatch.setattr("bittensor_core.get_encrypted_commit_v2", lambda **_: (b"sealed", 1))
    _current[:] = [FakeChain(tmp_path / "wallets")]
    return _current[0]


class Switchboard:
    """Stands between a gateway and the network. It notes each URL that the gateway asks for and
    never uses it: a link goes to the test's own miner on loopback, or nowhere."""

    def __init__(self, dial) -> None:
        self.asked: set[str] = set()
        self.miners: list = []
        self._dial = dial

    def __call__(self, entry, *arguments):
        self.asked.add(str(entry.url))
        for miner in self.miners:
            if miner.identity.address == entry.address:
                return self._dial(entry.model_copy(update={"url": miner.url}), *arguments)
        raise ConnectionError("no such miner in this test")


@pytest.fixture(autouse=True)
def switchboard(monkeypatch) -> Switchboard:
    board = Switchboard(fleet.dial)
    monkeypatch.setattr(fleet, "dial", board)
    return board
