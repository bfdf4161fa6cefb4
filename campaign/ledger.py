"""A run's folder. Every record is written once, whole or not at all.

run.json                         the format's version, and the settings of the latest start
rollouts/train-3/ID.msgpack      by split and step
updates/000003.json              written before anything is sampled from the update's weights
evaluations/000000.json
checkpoints/step-000030/
logs/, live.json, lock           what is going on now; none is needed for a resume
"""

import fcntl
import json
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from campaign.summaries import Result, Update
from learner.checkpoints import Checkpoints, sync
from trees.errors import BadInput, Failure
from trees.records import Rollout, Split
from trees.wire import pack, unpack

FORMAT = 1
Record = TypeVar("Record", bound=BaseModel)


class Run(BaseModel):
    format: int = FORMAT
    identity: dict[str, Any]
    evaluation_digest: str  # at the first start
    revision: str | None  # of a model from the hub, so that a resume starts from the same weights
    settings: dict[str, Any]


class Ledger:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.checkpoints = Checkpoints(folder / "checkpoints")

    def exists(self) -> bool:
        return (self.folder / "run.json").is_file()

    def run(self) -> Run:
        if not self.exists():
            raise BadInput(f"{self.folder}: this is not a run's folder: it has no run.json")
        path = self.folder / "run.json"
        with _reading(path):
            if (found := json.loads(path.read_bytes())["format"]) > FORMAT:
                raise BadInput(f"{path}: format {found} is newer than this arborl's, {FORMAT}. Upgrade arborl")
        return _read(path, Run)

    def write_run(self, run: Run) -> None:
        write_whole(self.folder / "run.json", run.model_dump_json(indent=1).encode())

    def write_rollout(self, rollout: Rollout) -> None:
        write_whole(self._rollout_path(rollout.id), pack(rollout))

    def rollout(self, rollout_id: str) -> Rollout:
        with _reading(path := self._rollout_path(rollout_id)):
            return unpack(path.read_bytes())

    def rollout_ids(self, split: Split | None = None, step: int | None = None) -> list[str]:
        """In order of step, with each evaluation after the update that it scores."""
        files = self.folder.glob(f"rollouts/{split or '*'}-{'*' if step is None else step}/*.msgpack")
        return sorted((path.stem for path in files), key=_order)

    def step(self) -> int:
        """The number of updates made."""
        return max((int(path.stem) for path in self.folder.glob("updates/[0-9]*.json")), default=0)

    def write_update(self, update: Update) -> None:
        write_whole(self.folder / f"updates/{update.step:06d}.json", update.model_dump_json().encode())

    def update(self, step: int) -> Update:
        return _read(self.folder / f"updates/{step:06d}.json", Update)

    def write_evaluation(self, result: Result) -> None:
        write_whole(self.folder / f"evaluations/{result.step:06d}.json", result.model_dump_json().encode())

    def evaluations(self) -> dict[int, Result]:
        return {int(p.stem): _read(p, Result) for p in sorted(self.folder.glob("evaluations/[0-9]*.json"))}

    def write_live(self, live: dict[str, Any]) -> None:
        write_whole(self.folder / "live.json", json.dumps(live).encode(), durable=False)

    def live(self) -> dict[str, Any] | None:
        """What the run is doing, or None if it is not running."""
        if not (self.folder / "lock").exists():
            return None
        with open(self.folder / "lock") as lock:
            if _try_lock(lock, fcntl.LOCK_SH):
                return None
        path = self.folder / "live.json"
        return json.loads(path.read_bytes()) if path.exists() else {}

    @contextmanager
    def locked(self) -> Iterator[None]:
        """One writer at a time. The kernel lets go of the lock however its holder ends."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = open(self.folder / "lock", "a")  # noqa: SIM115
        except OSError as error:
            raise BadInput(f"run_dir: {self.folder}: {error.strerror}") from error
        with lock:
            deadline = time.monotonic() + 1  # `status` holds it for an instant
            while not _try_lock(lock, fcntl.LOCK_EX):
                if time.monotonic() > deadline:
                    raise BadInput(f"run_dir: another arborl is running in {self.folder}")
                time.sleep(0.05)
            yield

    def _rollout_path(self, rollout_id: str) -> Path:
        return self.folder / "rollouts" / "-".join(rollout_id.split("-")[:2]) / f"{rollout_id}.msgpack"


def _order(rollout_id: str) -> tuple[int, ...]:
    step, *rest = map(int, re.findall(r"\d+", rollout_id))
    return step, rollout_id.startswith("eval"), *rest


def _try_lock(file: Any, kind: int) -> bool:
    try:
        fcntl.flock(file, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def write_whole(path: Path, content: bytes, durable: bool = True) -> None:
    scratch = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch.write_bytes(content)
        if durable:
            sync(scratch)
        scratch.replace(path)
        if durable:
            sync(path.parent)
    except OSError as error:
        with suppress(OSError):
            scratch.unlink()
        raise Failure(f"{path} could not be written: {error.strerror}") from error


def _read(path: Path, model: type[Record]) -> Record:
    with _reading(path):
        return model.model_validate_json(path.read_bytes())


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise BadInput(f"{path}: this record is missing or damaged: {str(error).partition(chr(10))[0]}") from error
