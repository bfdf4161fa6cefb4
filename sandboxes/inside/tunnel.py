"""The supervisor's end of the line to the host, and the connections that travel on it."""

import _socket
import os
import select

from .frames import ACK, CHUNK, CLOSE, DATA, HEADER, OPEN, frame, parse

MAX_CHANNELS = 256


def send(kind: int, channel: int = 0, payload: bytes = b"") -> None:
    data = memoryview(frame(kind, channel, payload))
    while data:
        data = data[os.write(1, data) :]


def receive() -> "tuple[int, int, bytes]":
    kind, channel, length = parse(_read(HEADER))
    return kind, channel, _read(length)


def _read(length: int) -> bytes:
    parts = []
    while length:
        parts.append(os.read(0, min(length, 1 << 20)))
        if not parts[-1]:
            raise SystemExit("the host has gone")
        length -= len(parts[-1])
    return b"".join(parts)


class Tunnel:
    def __init__(self, ports: "list[int]") -> None:
        self._listeners, self._opened = {}, 0
        self._sockets: dict[int, int] = {}  # by channel
        self._unwritten: dict[int, bytes] = {}
        self._unanswered: set[int] = set()
        for port in ports:
            listener = _socket.socket()
            listener.setsockopt(_socket.SOL_SOCKET, _socket.SO_REUSEADDR, 1)
            listener.bind(("127.0.0.1", port))
            listener.listen(MAX_CHANNELS)
            self._listeners[listener.fileno()] = (listener, port)

    def wait(self, others: "list[int]", seconds: float) -> "list[int]":
        """Move what can be moved. Returns those of `others` that are ready to be read."""
        reading = {fd: channel for channel, fd in self._sockets.items() if channel not in self._unanswered}
        writing = {self._sockets[channel]: channel for channel in self._unwritten}
        accepting = list(self._listeners) if len(self._sockets) < MAX_CHANNELS else []
        readable, writable, _ = select.select([*others, *accepting, *reading], list(writing), [], seconds)
        for fd in writable:
            self._write(writing[fd])
        for fd in readable:
            if fd in self._listeners:
                self._accept(*self._listeners[fd])
            elif reading.get(fd) in self._sockets:
                self._forward(reading[fd])
        return [fd for fd in readable if fd in others]

    def handle(self, kind: int, channel: int, payload: bytes) -> None:
        if kind == ACK:
            self._unanswered.discard(channel)
        elif kind == DATA and channel in self._sockets:
            self._unwritten[channel] = payload
        elif kind == CLOSE and channel in self._sockets:
            self._close(channel)

    def _accept(self, listener: _socket.socket, port: int) -> None:
        self._opened += 1
        self._sockets[self._opened] = fd = listener._accept()[0]  # type: ignore[attr-defined]
        os.set_blocking(fd, False)
        send(OPEN, self._opened, b"%d" % port)

    def _forward(self, channel: int) -> None:
        try:
            data = os.read(self._sockets[channel], CHUNK)
        except OSError:
            data = b""
        if data:
            self._unanswered.add(channel)
            send(DATA, channel, data)
        else:
            self._close(channel)

    def _write(self, channel: int) -> None:
        data = self._unwritten.pop(channel)
        try:
            rest = data[os.write(self._sockets[channel], data) :]
        except OSError:
            return self._close(channel)
        if not rest:
            return send(ACK, channel)
        self._unwritten[channel] = rest
        return None

    def _close(self, channel: int) -> None:
        os.close(self._sockets.pop(channel))
        self._unwritten.pop(channel, None)
        send(CLOSE, channel)
