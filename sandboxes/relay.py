"""Carry a harness's connection to the proxy. If the proxy dies before it answers, the next one gets the request."""

import asyncio
from contextlib import closing, suppress

from sandboxes.inside.frames import CHUNK
from sandboxes.supervision import Channel
from trees.racing import until_first_ends

RESTART_SECONDS = 300
ATTEMPTS = 8  # at one request
KEPT_BYTES = 80 << 20  # more than the proxy takes


async def relay(port: int, channel: Channel) -> None:
    unanswered = bytearray()
    writer: asyncio.StreamWriter | None = None

    async def outward() -> None:
        while len(unanswered) < KEPT_BYTES and (data := await channel.read()):
            unanswered.extend(data)
            if writer and not writer.is_closing():
                with suppress(OSError):
                    writer.write(data)
                    await writer.drain()

    async def inward() -> None:
        nonlocal writer
        attempts = 0
        while (attempts := attempts + 1) <= ATTEMPTS and (streams := await _connect(port)):
            reader, writer = streams
            with closing(writer), suppress(OSError):
                writer.write(bytes(unanswered))
                while data := await reader.read(CHUNK):
                    unanswered.clear()
                    attempts = 0
                    await channel.write(data)
            if not unanswered:
                return

    await until_first_ends(outward(), inward())


async def _connect(port: int) -> tuple[asyncio.StreamReader, asyncio.StreamWriter] | None:
    for _ in range(4 * RESTART_SECONDS):
        with suppress(OSError):
            return await asyncio.open_connection("127.0.0.1", port)
        await asyncio.sleep(0.25)
    return None
