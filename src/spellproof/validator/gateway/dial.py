"""Opens a link: TLS, a WebSocket, and the handshake."""

import asyncio
import contextlib
import secrets
import ssl
from collections.abc import AsyncIterator

import aiohttp
from yarl import URL

from spellproof.host.registry import MinerEntry
from spellproof.protocol.faults import ProtocolError
from spellproof.protocol.handshake import NONCE_BYTES, ValidatorHandshake, expect
from spellproof.protocol.identity import Identity
from spellproof.protocol.messages import (
    LINK_PATH,
    MAX_FRAME_BYTES,
    Grant,
    Message,
    decode_from_miner,
    encode,
)
from spellproof.validator.gateway.link import binary

HANDSHAKE_SECONDS = 10.0
CLOSE_SECONDS = 1.0


def _tls() -> ssl.SSLContext:
    """No authority vouches for a miner's certificate. The handshake does, by signing its hash."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context


async def _no_redirects(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """A miner must not send the validator to any address but the one in the registry."""
    response = await send(request)
    if response.status != 101:
        response.close()
        raise ProtocolError(f"this is no miner: it answered with HTTP {response.status}")
    return response


@contextlib.asynccontextmanager
async def dial(
    entry: MinerEntry, identity: Identity, releases: list[str]
) -> AsyncIterator[tuple[aiohttp.ClientWebSocketResponse, str, Grant]]:
    """Yields the socket, the miner's release and its first grant.

    Raises `ProtocolError`, or `OSError` if the miner cannot be reached.
    """
    async with contextlib.AsyncExitStack() as exits:
        session = await exits.enter_async_context(
            aiohttp.ClientSession(middlewares=[_no_redirects])
        )
        try:
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                socket = await session.ws_connect(
                    URL(str(entry.url)).with_path(LINK_PATH),
                    ssl=_tls(),
                    autoping=False,
                    max_msg_size=MAX_FRAME_BYTES,
                )
                exits.push_async_callback(_close, socket)
                release, grant = await _shake_hands(socket, entry, identity, releases)
        except TimeoutError:
            raise ConnectionError(f"no handshake within {HANDSHAKE_SECONDS:g} s") from None
        except aiohttp.ClientConnectorError as error:
            refused = isinstance(error.os_error, ConnectionRefusedError)
            cause = "nothing listens there" if refused else error.os_error
            raise ConnectionError(f"cannot connect to {entry.url}: {cause}") from None
        except aiohttp.ClientError as error:
            raise ConnectionError(str(error)[:200]) from None
        yield socket, release, grant


async def _shake_hands(
    socket: aiohttp.ClientWebSocketResponse,
    entry: MinerEntry,
    identity: Identity,
    releases: list[str],
) -> tuple[str, Grant]:
    async def exchange(message: Message) -> Message:
        await socket.send_bytes(encode(message))
        kind, frame, _ = await socket.receive()
        return decode_from_miner(binary(kind, frame))

    tls: ssl.SSLObject | None = socket.get_extra_info("ssl_object")
    certificate = tls and tls.getpeercert(binary_form=True)
    if not certificate:
        raise ConnectionResetError("the connection closed")
    handshake = ValidatorHandshake(
        identity,
        miner=entry.address,
        releases=releases,
        certificate=certificate,
        nonce=secrets.token_bytes(NONCE_BYTES),
    )
    grant = expect(Grant, await exchange(handshake.prove(await exchange(handshake.hello))))
    return handshake.release, grant


async def _close(socket: aiohttp.ClientWebSocketResponse) -> None:
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(socket.close(), CLOSE_SECONDS)
