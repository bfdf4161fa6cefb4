"""The proxy as training uses it: a session for each rollout, named by its API key."""

import secrets
from collections.abc import Mapping, Sequence
from typing import Protocol

from proxy.responder import Responder
from proxy.server import start_server
from proxy.session import Capture, Session
from trees.filters import SideSign
from trees.wire import record


@record
class Access:
    key: str
    port: int


class Recording(Protocol):
    """A `Recorder`, in this process or another."""

    async def open(self, seed: str, side_signs: Sequence[SideSign] = (), group: str = "") -> Access: ...

    async def waited(self, key: str) -> float: ...

    async def close(self, key: str) -> Capture: ...


class Recorder:
    def __init__(self, responder: Responder, secrets: Mapping[str, str] | None = None) -> None:
        self._responder, self._secrets = responder, secrets
        self._sessions: dict[str, Session] = {}

    async def __aenter__(self) -> "Recorder":
        self._runner, self._port = await start_server(self._sessions.get)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._runner.cleanup()

    async def open(self, seed: str, side_signs: Sequence[SideSign] = (), group: str = "") -> Access:
        key = f"sk-{secrets.token_hex(20)}"
        self._sessions[key] = Session(self._responder, seed, side_signs, self._secrets, group)
        return Access(key, self._port)

    async def waited(self, key: str) -> float:
        return await self._sessions[key].waited()

    async def close(self, key: str) -> Capture:
        """From here on the key gets a 401."""
        return await self._sessions.pop(key).close()
