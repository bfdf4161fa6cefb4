"""One writer at a time, and what that writer is doing now."""

import fcntl
import json
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from trees.errors import BadInput, Failure
from trees.storage import is_remote, is_there, write_whole

BEAT_SECONDS, LEASE_SECONDS = 2.0, 20.0


class Lock:
    """In a folder, the kernel's lock, which goes however its holder ends. In object storage, a lease."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder / "lock"
        self._lost = False

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._leased() if is_remote(self._folder) else self._locked():
            yield

    def check(self) -> None:
        if self._lost:
            raise Failure(f"another arborl has taken {self._folder} over, since we were out of touch with it")

    def write_live(self, live: dict[str, Any]) -> None:
        with suppress(Failure):  # it is only for `status`
            write_whole(self._folder / "live.json", json.dumps(live).encode(), durable=False)

    def live(self) -> dict[str, Any] | None:
        """What the run is doing, or None if it is not running."""
        if is_remote(self._folder):
            running = time.time() - self._lease().get("time", 0) < LEASE_SECONDS
        elif running := is_there(self._path):
            with open(self._path) as file:
                running = not _try_lock(file, fcntl.LOCK_SH)
        path = self._folder / "live.json"
        return None if not running else json.loads(path.read_bytes()) if is_there(path) else {}

    @contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            file = open(self._path, "a")  # noqa: SIM115
        except OSError as error:
            raise BadInput(f"run_dir: {self._folder}: {error.strerror}") from error
        with file:
            deadline = time.monotonic() + 1  # `status` holds it for an instant
            while not _try_lock(file, fcntl.LOCK_EX):
                if time.monotonic() > deadline:
                    raise self._taken()
                time.sleep(0.05)
            yield

    @contextmanager
    def _leased(self) -> Iterator[None]:
        """No two clocks are compared: a lease is dead if it does not change while we watch it."""
        owner, ended = secrets.token_hex(8), threading.Event()
        try:
            seen, deadline = self._lease(), time.monotonic() + LEASE_SECONDS
        except Exception as error:  # each storage library has errors of its own
            raise BadInput(f"run_dir: {self._folder}: {error}") from error
        while seen and time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 2)
            if (now := self._lease()) and now != seen:
                raise self._taken()
            seen = now

        def renew() -> None:
            write_whole(self._path, json.dumps({"owner": owner, "time": time.time()}).encode(), durable=False)

        def beat() -> None:
            while not self._lost and not ended.wait(BEAT_SECONDS):
                with suppress(Exception):  # an outage shows in the run's own writes
                    self._lost = self._lease().get("owner", owner) != owner
                    None if self._lost else renew()

        renew()
        time.sleep(BEAT_SECONDS)  # of two that began at once, the later write stands
        if self._lease().get("owner") != owner:
            raise self._taken()
        (beating := threading.Thread(target=beat, daemon=True)).start()
        try:
            yield
        finally:
            ended.set()
            beating.join(LEASE_SECONDS)
            with suppress(Exception):
                None if self._lost else self._path.unlink()

    def _lease(self) -> dict[str, Any]:
        try:
            return json.loads(self._path.read_bytes())
        except FileNotFoundError:
            return {}

    def _taken(self) -> BadInput:
        return BadInput(f"run_dir: another arborl is running in {self._folder}")


def _try_lock(file: Any, kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
