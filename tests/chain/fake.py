"""A chain in memory, under the real SDK. It keeps the rules that the daemons depend on."""

import asyncio
import ipaddress
from dataclasses import dataclass
from pathlib import Path

import bittensor as bt
from bittensor import sp_core

from spellproof.chain.hotkey import Hotkey
from spellproof.chain.subnet import Subnet

URL = "ws://chain.invalid"
NETUID = 7
SCHEMES = {"sr25519": sp_core.CRYPTO_SR25519, "ed25519": sp_core.CRYPTO_ED25519}
SERVING_RATE_LIMIT = 50


def hotkey_file(folder: Path, name: str, scheme: str = "sr25519") -> Path:
    """As the SDK's wallet writes it."""
    wallet = bt.Wallet("wallet", name, str(folder))
    if not wallet.hotkey_file.exists_on_device():
        seed = name.encode().ljust(32)
        wallet.regenerate_hotkey(seed=seed, crypto_type=SCHEMES[scheme], suppress=True)
    return Path(wallet.hotkey_file.path)


@dataclass
class Slot:
    hotkey: str
    permit: bool = False
    stake: int = 0
    axon: dict | None = None
    last_update: int = 1


def axon(ip: str, port: int = 8091) -> dict:
    address = ipaddress.ip_address(ip)
    return {"ip": int(address), "ip_type": address.version, "port": port}


class FakeChain:
    """The SDK's `Substrate` protocol. Each transaction makes a block, which is final at once."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.block = 1000
        self.slots: list[Slot] = []
        self.storage = {"WeightsSetRateLimit": 100, "Tempo": 360, "RevealPeriodEpochs": 1}
        self.included: list[tuple[str, dict]] = []
        self.connections = 0
        self.down = False
        self.on_connect = self.before_inclusion = self.after_inclusion = lambda: None
        self.refusal: str | None = None
        self._served_at: dict[str, int] = {}

    def key(self, name: str, scheme: str = "sr25519") -> Hotkey:
        return Hotkey(hotkey_file(self.folder, name, scheme))

    def register(self, name: str, scheme: str = "sr25519", *, uid=None, **facts) -> Hotkey:
        key = self.key(name, scheme)
        uid = len(self.slots) if uid is None else uid
        self.slots[uid : uid + 1] = [Slot(key.ss58, **facts)]
        return key

    def subnet(self, name: str) -> Subnet:
        return Subnet(URL, NETUID, self.key(name))

    def flags(self, name: str) -> dict:
        return {"chain": URL, "netuid": NETUID, "hotkey": hotkey_file(self.folder, name)}

    @property
    def weights(self) -> list[dict[int, int]]:
        sets = (params for call, params in self.included if call == "set_mechanism_weights")
        return [dict(zip(each["dests"], each["weights"], strict=True)) for each in sets]

    async def connect(self) -> None:
        self.connections += 1
        if self.down:
            raise bt.result.RpcConnectionError("the node is down")
        if stall := self.on_connect():
            await asyncio.sleep(stall)

    async def close(self) -> None:
        pass

    async def block_number(self) -> int:
        return self.block

    finalized_block_number = block_number

    async def block_hash(self, block=None) -> str:
        return hex(block or self.block)

    async def block_time(self) -> float:
        return 12.0

    async def query_map(self, module, item, params=None, block_hash=None) -> list:
        return []

    async def query(self, module, item, params=None, block_hash=None):
        if item == "Uids":
            return next((uid for uid, s in enumerate(self.slots) if s.hotkey == params[1]), None)
        if item == "LastUpdate":
            return [slot.last_update for slot in self.slots]
        return self.storage.get(item)

    async def runtime_call(self, api, method, params, block_hash=None):
        assert method == "get_metagraph"
        if params != [NETUID]:
            return None
        return {
            "block": self.block,
            "tempo": self.storage["Tempo"],
            **dict.fromkeys(("last_step", "blocks_since_last_step", "network_registered_at"), 0),
            **dict.fromkeys(("owner_hotkey", "owner_coldkey"), ""),
            "hotkeys": [slot.hotkey for slot in self.slots],
            "validator_permit": [slot.permit for slot in self.slots],
            "total_stake": [slot.stake * 10**9 for slot in self.slots],
            "axons": [slot.axon for slot in self.slots],
            "last_update": [slot.last_update for slot in self.slots],
        }

    async def compose(self, call):
        return call

    async def estimate_fee(self, call, keypair):
        return bt.Balance.from_rao(0)

    async def submit(self, call, keypair, *, period, **_):
        _, function, params = call
        self.period = period
        self.before_inclusion()
        self.block += 1
        slot = next(slot for slot in self.slots if slot.hotkey == keypair.ss58_address)
        if refusal := self.refusal or self._dispatch(slot, function, params):
            error = bt.ChainError(refusal, refusal)
            return bt.ExtrinsicResult(False, refusal, block_hash=hex(self.block), error=error)
        self.included.append((function, params))
        self.after_inclusion()
        return bt.ExtrinsicResult(True, "Success", block_hash=hex(self.block))

    def _dispatch(self, slot: Slot, function: str, params: dict) -> str | None:
        if function == "serve_axon":
            if self.block - self._served_at.get(slot.hotkey, 0) < SERVING_RATE_LIMIT:
                return "ServingRateLimitExceeded"
            slot.axon, self._served_at[slot.hotkey] = params, self.block
        elif self.block - slot.last_update < self.storage["WeightsSetRateLimit"]:
            return "SettingWeightsTooFast"
        else:
            slot.last_update = self.block
        return None
