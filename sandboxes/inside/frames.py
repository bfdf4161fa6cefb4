"""What host and supervisor say over the supervisor's standard streams: a kind, a channel, a length, bytes.

Each connection that the command opens to one of our ports is a channel. Either side sends one DATA
and waits for its ACK, so neither ever holds more than that for a slow reader.
"""

HEADER, CHUNK, TAIL = 9, 1 << 18, 1 << 15
JOB, ARCHIVE, TIME_UP, STARTED, STDOUT, STDERR, ENDED, OPEN, DATA, ACK, CLOSE = range(11)


def frame(kind: int, channel: int = 0, payload: bytes = b"") -> bytes:
    return bytes([kind]) + channel.to_bytes(4, "big") + len(payload).to_bytes(4, "big") + payload


def parse(header: bytes) -> "tuple[int, int, int]":
    return header[0], int.from_bytes(header[1:5], "big"), int.from_bytes(header[5:], "big")
