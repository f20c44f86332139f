import asyncio
import contextlib

from spellproof.host.listener import LOOPBACK
from spellproof.soak.cable import Cable


async def echo(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(ConnectionError):
        while data := await reader.read(100):
            writer.write(data)


async def comes_back(reader, writer) -> bool:
    with contextlib.suppress(ConnectionError):
        writer.write(b"ping")
        return await reader.read(4) == b"ping"
    return False


async def test_a_cut_cable_drops_its_connections_and_takes_none_until_it_is_mended():
    async with await asyncio.start_server(echo, LOOPBACK, 0) as far:
        cable = Cable(far.sockets[0].getsockname()[1])
        async with cable.laid():
            ends = [await asyncio.open_connection(LOOPBACK, cable.port)]
            assert await comes_back(*ends[0])
            cable.cut()
            assert not await comes_back(*ends[0])
            ends.append(await asyncio.open_connection(LOOPBACK, cable.port))
            assert not await comes_back(*ends[1])
            cable.mend()
            ends.append(await asyncio.open_connection(LOOPBACK, cable.port))
            assert await comes_back(*ends[2])
            for _, writer in ends:
                writer.close()
