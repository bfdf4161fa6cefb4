"""The proxy as training uses it: a session for each rollout, named by its API key."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from proxy.hooks import Hook, HookedSession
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

    async def open(
        self, seed: str, side_signs: Sequence[SideSign] = (), group: str = "", script: Any = None
    ) -> Access: ...

    async def waited(self, key: str) -> float: ...

    async def latest(self, key: str) -> int: ...

    async def close(self, key: str) -> Capture: ...


class Recorder:
    def __init__(
        self,
        responder: Responder,
        secrets: Mapping[str, str] | None = None,
        folder: Path | None = None,
        hooks: Callable[[Any], Hook] | None = None,
    ) -> None:
        """With a `folder` for its journals, it takes over the port and the rollouts of the last one there.

        `hooks` makes the hook of a rollout that is opened with a script.
        """
        self._responder, self._secrets, self._folder, self._hooks = responder, secrets, folder, hooks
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
                    self._add(path.name, journal, *entries[0]).restore(entries[1:], idle)
        self._runner, self._port = await start_server(self._sessions.get, port)
        if folder:
            (folder / f"port.{self._port}").touch()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._runner.cleanup()

    async def open(self, seed: str, side_signs: Sequence[SideSign] = (), group: str = "", script: Any = None) -> Access:
        """A rollout that lost its sandbox comes again under the same seed, and what is left of it goes."""
        if seed in self._keys:
            await self.close(self._keys[seed])
        key = f"sk-{secrets.token_hex(20)}"
        if journal := Journal(self._folder / key) if self._folder else None:
            journal.add((seed, side_signs, group, script))
        self._add(key, journal, seed, side_signs, group, script)
        return Access(key, self._port)

    async def waited(self, key: str) -> float:
        return await self._sessions[key].waited() if key in self._sessions else 0.0

    async def latest(self, key: str) -> int:
        """The number of the last call whose reply the harness has got, or -1."""
        calls = self._sessions[key].calls if key in self._sessions else []
        return next((i for i in reversed(range(len(calls))) if not (calls[i].dropped or calls[i].side)), -1)

    async def close(self, key: str) -> Capture:
        """From here on the key gets a 401."""
        if not (session := self._sessions.pop(key, None)):
            return Capture((), "the proxy was restarted as it handed over this rollout's calls")
        self._keys.pop(session.seed, None)
        return await session.close()

    def _add(
        self, key: str, journal: Journal | None, seed: str, side_signs: Sequence[SideSign], group: str, script: Any
    ) -> Session:
        arguments = self._responder, seed, side_signs, self._secrets, group, journal
        assert self._hooks or not script
        session = HookedSession(self._hooks(script), *arguments) if script and self._hooks else Session(*arguments)
        self._sessions[key], self._keys[seed] = session, key
        return session
