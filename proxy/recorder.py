"""The proxy as training uses it: a session for each rollout, named by its API key."""

import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from proxy.journal import Journal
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
    def __init__(
        self, responder: Responder, secrets: Mapping[str, str] | None = None, folder: Path | None = None
    ) -> None:
        """With a `folder` for its journals, it takes over the port and the rollouts of the last one there."""
        self._responder, self._secrets, self._folder = responder, secrets, folder
        self._sessions: dict[str, Session] = {}
        self._keys: dict[str, str] = {}  # by seed

    async def __aenter__(self) -> "Recorder":
        folder, port = self._folder, 0
        if folder:
            folder.mkdir(0o700, exist_ok=True)
            port = max((int(path.suffix[1:]) for path in folder.glob("port.*")), default=0)
            for path in folder.glob("sk-*"):
                idle = (journal := Journal(path)).idle_seconds()
                if entries := list(journal.entries()):
                    seed, side_signs, group = entries[0]
                    self._add(path.name, seed, side_signs, group, journal).restore(entries[1:], idle)
        self._runner, self._port = await start_server(self._sessions.get, port)
        if folder:
            (folder / f"port.{self._port}").touch()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._runner.cleanup()

    async def open(self, seed: str, side_signs: Sequence[SideSign] = (), group: str = "") -> Access:
        """A rollout that lost its sandbox comes again under the same seed, and what is left of it goes."""
        if seed in self._keys:
            await self.close(self._keys[seed])
        key = f"sk-{secrets.token_hex(20)}"
        if journal := Journal(self._folder / key) if self._folder else None:
            journal.add((seed, side_signs, group))
        self._add(key, seed, side_signs, group, journal)
        return Access(key, self._port)

    async def waited(self, key: str) -> float:
        return await self._sessions[key].waited() if key in self._sessions else 0.0

    async def close(self, key: str) -> Capture:
        """From here on the key gets a 401."""
        if not (session := self._sessions.pop(key, None)):
            return Capture((), "the proxy was restarted as it handed over this rollout's calls")
        self._keys.pop(session.seed, None)
        return await session.close()

    def _add(self, key: str, seed: str, side_signs: Sequence[SideSign], group: str, journal: Journal | None) -> Session:
        session = self._sessions[key] = Session(self._responder, seed, side_signs, self._secrets, group, journal)
        self._keys[seed] = key
        return session
