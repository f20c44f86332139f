"""The validator's end of a link, as little of it as a test of the miner needs."""

import contextlib
import secrets
from dataclasses import dataclass, field

import aiohttp

from spellproof.protocol.handshake import ValidatorHandshake
from spellproof.protocol.job import Job
from spellproof.protocol.messages import LINK_PATH, End, Step, decode_from_miner, encode
from spellproof.protocol.release import Release
from spellproof.protocol.sampling import Sampling
from spellproof.protocol.vocabulary import Vocabulary

RELEASE = Release(
    repository="bytes",
    revision=None,
    weights={},
    config="",
    tokenizer="",
    dtype="float32",
    vocab_size=256,
    context_length=100_000,
    end_of_turn_ids=(0,),
)
VOCABULARY = Vocabulary([bytes([byte]) for byte in range(256)], frozenset({0}))


def job(prompt=(5, 6, 7), resumed=(), max_tokens=8, **settings) -> Job:
    sampling = Sampling(max_tokens=max_tokens, **{"seed": 1} | settings)
    return Job(id="job", prompt_ids=[*prompt], resumed_ids=[*resumed], sampling=sampling)


@dataclass
class Work:
    ids: list[int] = field(default_factory=list)
    evidence: bytes = b""
    end: End | None = None


class Peer:
    def __init__(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        self.socket = socket
        self.work: dict[int, Work] = {}

    async def send(self, *messages) -> None:
        for message in messages:
            await self.socket.send_bytes(encode(message))

    async def read(self):
        message = decode_from_miner(await self.socket.receive_bytes(timeout=20))
        if isinstance(message, Step):
            width = len(message.evidence) // len(message.ids)
            for index, stream in enumerate(message.streams):
                work = self.work.setdefault(stream, Work())
                assert work.end is None, "a token came after its stream's end"
                work.ids.append(message.ids[index])
                work.evidence += message.evidence[index * width : (index + 1) * width]
        elif isinstance(message, End):
            work = self.work.setdefault(message.stream, Work())
            assert work.end is None, "a stream ended twice"
            work.end = message
        return message

    async def next(self, kind):
        while not isinstance(message := await self.read(), kind):
            pass
        return message

    async def ended(self, stream: int) -> Work:
        while not self.work.get(stream, Work()).end:
            await self.read()
        return self.work[stream]

    async def shake_hands(self, identity, miner: str, release: str = RELEASE.id):
        """The miner's last word in the handshake: a grant or a refusal."""
        handshake = ValidatorHandshake(
            identity,
            miner=miner,
            releases=[release],
            certificate=self.socket.get_extra_info("ssl_object").getpeercert(binary_form=True),
            nonce=secrets.token_bytes(32),
        )
        await self.send(handshake.hello)
        reply = await self.read()
        if not hasattr(reply, "signature"):
            return reply
        await self.send(handshake.prove(reply))
        return await self.read()


@contextlib.asynccontextmanager
async def dial(url: str):
    async with (
        aiohttp.ClientSession() as session,
        session.ws_connect(url + LINK_PATH, ssl=False, max_msg_size=0) as socket,
    ):
        yield Peer(socket)
