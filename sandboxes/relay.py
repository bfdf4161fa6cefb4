"""Carry a harness's connection to the proxy. If the proxy dies before it answers, the next one gets the request."""

import asyncio
from contextlib import suppress

from sandboxes.inside.frames import CHUNK
from sandboxes.supervision import Channel

RESTART_SECONDS = 300
ATTEMPTS = 8  # at one request
KEPT_BYTES = 80 << 20  # more than the proxy takes


class Relay:
    def __init__(self, port: int, channel: Channel) -> None:
        self._port, self._channel = port, channel
        self._unanswered = bytearray()
        self._writer: asyncio.StreamWriter | None = None

    async def run(self) -> None:
        tasks = [asyncio.create_task(self._outward()), asyncio.create_task(self._inward())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            if self._writer:
                self._writer.close()

    async def _outward(self) -> None:
        while len(self._unanswered) < KEPT_BYTES and (data := await self._channel.read()):
            self._unanswered += data
            if (writer := self._writer) and not writer.is_closing():
                with suppress(OSError):
                    writer.write(data)
                    await writer.drain()

    async def _inward(self) -> None:
        attempts = 0
        while (attempts := attempts + 1) <= ATTEMPTS and (streams := await self._connect()):
            reader, self._writer = streams
            self._writer.write(bytes(self._unanswered))
            with suppress(OSError):
                while data := await reader.read(CHUNK):
                    self._unanswered, attempts = bytearray(), 0
                    await self._channel.write(data)
            self._writer.close()
            if not self._unanswered:
                return

    async def _connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter] | None:
        for _ in range(4 * RESTART_SECONDS):
            with suppress(OSError):
                return await asyncio.open_connection("127.0.0.1", self._port)
            await asyncio.sleep(0.25)
        return None


async def relay(port: int, channel: Channel) -> None:
    await Relay(port, channel).run()
