"""The one way out of a sandbox: connections to its listener are piped to the proxy."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

MAX_CONNECTIONS = 256


@asynccontextmanager
async def relaying(listener: socket.socket, port: int) -> AsyncIterator[None]:
    """`listener` was opened inside the sandbox's network namespace, and we accept on it from outside."""
    connections: set[asyncio.StreamWriter] = set()

    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connections.add(writer)
        with suppress(OSError):
            if len(connections) <= MAX_CONNECTIONS:
                proxy_reader, proxy_writer = await asyncio.open_connection("127.0.0.1", port)
                await asyncio.gather(_pipe(reader, proxy_writer), _pipe(proxy_reader, writer))
        writer.close()
        connections.discard(writer)

    server = await asyncio.start_server(connect, sock=listener)
    try:
        yield
    finally:
        server.close()
        for writer in connections:
            writer.transport.abort()


async def _pipe(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()
    writer.close()
