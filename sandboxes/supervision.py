"""The host's end of the line to a supervisor, whichever backend started it. Nothing that it says is trusted."""

import asyncio
import marshal
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any

from sandboxes.inside import frames
from sandboxes.inside.tunnel import MAX_CHANNELS
from sandboxes.job import Job, SandboxFault
from trees.racing import until_first_ends

PATIENCE = 120.0  # seconds for a sandbox to start, and again to hand back its workspace


@dataclass
class Line:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    def send(self, kind: int, channel: int = 0, payload: bytes = b"") -> None:
        if not self.writer.is_closing():
            self.writer.write(frames.frame(kind, channel, payload))


class Channel:
    """A connection that the command opened."""

    def __init__(self, line: Line, number: int) -> None:
        self._line, self._number = line, number
        self.incoming: asyncio.Queue[bytes] = asyncio.Queue(2)  # one piece of data, and the end
        self.answered, self.closed = asyncio.Event(), False

    async def read(self) -> bytes:
        data = await self.incoming.get()
        self._line.send(frames.ACK, self._number)
        return data

    async def write(self, data: bytes) -> None:
        if self.closed:
            raise BrokenPipeError
        self.answered.clear()
        self._line.send(frames.DATA, self._number, data)
        await self.answered.wait()

    async def join(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Pipe both ways until either side closes."""

        async def outward() -> None:
            with suppress(OSError):
                while data := await self.read():
                    writer.write(data)
                    await writer.drain()

        async def inward() -> None:
            with suppress(OSError):
                while data := await reader.read(frames.CHUNK):
                    await self.write(data)

        with closing(writer):
            await until_first_ends(outward(), inward())


Route = Callable[[Channel], Awaitable[None]]


@dataclass
class Report:
    started: bool = False
    ending: str = ""  # empty if the supervisor never said
    parts: dict[int, bytearray] = field(default_factory=dict)


async def supervise(
    line: Line, job: Job, orders: dict[str, Any], archive: bytes, routes: Mapping[int, Route]
) -> Report:
    """Give the orders, carry the command's connections, and say when its time is up."""
    line.send(frames.JOB, 0, marshal.dumps(orders | {"ports": list(routes)}, 4))
    line.send(frames.ARCHIVE, 0, archive)
    report, started = Report(), asyncio.Event()
    listening = asyncio.create_task(_listen(line, routes, report, started, orders["archive_limit"] + 2 * frames.CHUNK))
    listening.add_done_callback(lambda _: started.set())
    try:
        await asyncio.wait_for(started.wait(), PATIENCE)
        deadline, extra = time.monotonic() + job.timeout, 0.0
        while not listening.done() and (left := deadline + extra - time.monotonic()) > 0:
            if not (await asyncio.wait([listening], timeout=left))[0]:
                extra = await job.extra_time()
        if not listening.done():
            line.send(frames.TIME_UP)
            await asyncio.wait([listening], timeout=PATIENCE)
    except TimeoutError:
        raise SandboxFault(f"waited {PATIENCE:.0f} s for the sandbox to start") from None
    finally:
        listening.cancel()
    return report


async def _listen(line: Line, routes: Mapping[int, Route], report: Report, started: asyncio.Event, room: int) -> None:
    channels: dict[int, tuple[Channel, asyncio.Task[None]]] = {}

    async def serve(number: int, channel: Channel, route: Route) -> None:
        with suppress(OSError):
            await route(channel)
        line.send(frames.CLOSE, number)
        del channels[number]

    try:
        while len(channels) <= 2 * MAX_CHANNELS and room > 0:
            kind, number, length = frames.parse(await line.reader.readexactly(frames.HEADER))
            if length > frames.CHUNK:
                return
            payload = await line.reader.readexactly(length)
            if kind == frames.STARTED:
                report.started = True
                started.set()
            elif kind == frames.ENDED:
                report.ending = payload.decode("ascii")[:16]
                line.send(frames.ENDED)
                return
            elif kind == frames.OPEN and number not in channels:
                channel = Channel(line, number)
                channels[number] = channel, asyncio.create_task(serve(number, channel, routes[int(payload)]))
            elif kind == frames.ACK and number in channels:
                channels[number][0].answered.set()
            elif kind in (frames.DATA, frames.CLOSE) and number in channels:
                (channel := channels[number][0]).incoming.put_nowait(payload)
                if kind == frames.CLOSE:  # no write will be answered now
                    channel.closed = True
                    channel.answered.set()
            elif kind in (frames.ARCHIVE, frames.STDOUT, frames.STDERR):
                report.parts.setdefault(kind, bytearray()).extend(payload)
                room -= length
    except (EOFError, OSError, KeyError, ValueError, asyncio.QueueFull):
        pass  # the report has no ending, which says it all
    finally:
        for _, task in channels.values():
            task.cancel()
