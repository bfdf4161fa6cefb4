"""A run's folder, on a disk or in object storage. Every record is written once, whole or not at all.

run.json                         the format's version, and the settings of the latest start
rollouts/train-3/ID.msgpack      by split and step
updates/000003.json              written before anything is sampled from the update's weights
evaluations/000000.json
lineups/000005.json              if the campaign adapts: what each update was given, and why
checkpoints/step-000030/
logs/, live.json, lock           what is going on now; none is needed for a resume
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count, groupby, takewhile
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from campaign.lineups import Lineup
from campaign.lock import Lock
from campaign.summaries import Result, Update
from learner.checkpoints import Checkpoints
from trees.errors import BadInput
from trees.records import Rollout, Split
from trees.storage import is_remote, is_there, location, matching, remove, write_whole
from trees.wire import pack, unpack

FORMAT = 1


class Run(BaseModel):
    format: int = FORMAT
    identity: dict[str, Any]
    evaluation_digest: str  # at the first start
    revision: str | None  # of a model from the hub, so that a resume starts from the same weights
    settings: dict[str, Any]


class Ledger:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.checkpoints, self.lock = Checkpoints(folder / "checkpoints"), Lock(folder)
        self.variants = folder / "variants.json"  # what `arborl rig` found

    @classmethod
    def at(cls, name: str) -> "Ledger":
        return cls(location(name))

    @property
    def warm(self) -> "Ledger":
        """The warm start's rollouts, and its model as checkpoint 1."""
        return Ledger(self.folder / "warm")

    def exists(self) -> bool:
        return is_there(self.folder / "run.json")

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
        write_whole(self.rollout_path(rollout.id), pack(rollout))

    def rollout(self, rollout_id: str) -> Rollout:
        with _reading(path := self.rollout_path(rollout_id)):
            return unpack(path.read_bytes())

    def groups(self, rollout_ids: Sequence[str]) -> list[list[Rollout]]:
        return [list(group) for _, group in groupby(map(self.rollout, rollout_ids), lambda one: one.group)]

    def find_rollout(self, rollout_id: str) -> Rollout | None:
        return self.rollout(rollout_id) if is_there(self.rollout_path(rollout_id)) else None

    def rollout_ids(self, split: Split | None = None, step: int | None = None) -> list[str]:
        """In order of step, with each evaluation after the update that it scores."""
        rollouts = self.folder / "rollouts"
        if split and step is not None:  # with no wildcard, nothing else is listed
            files = matching(rollouts / f"{split}-{step}", "*.msgpack")
        else:
            files = matching(rollouts, f"{split or '*'}-*/*.msgpack")
        return sorted((path.stem for path in files), key=_order)

    def step(self) -> int:
        """The number of updates made."""
        return max((int(path.stem) for path in matching(self.folder / "updates", "[0-9]*.json")), default=0)

    def write_update(self, update: Update) -> None:
        self.lock.check()
        write_whole(self.folder / f"updates/{update.step:06d}.json", update.model_dump_json().encode())

    def update(self, step: int) -> Update:
        return _read(self.folder / f"updates/{step:06d}.json", Update)

    def write_evaluation(self, result: Result) -> None:
        write_whole(self.folder / f"evaluations/{result.step:06d}.json", result.model_dump_json().encode())

    def evaluations(self) -> dict[int, Result]:
        return {int(p.stem): _read(p, Result) for p in sorted(matching(self.folder / "evaluations", "[0-9]*.json"))}

    def write_lineup(self, lineup: Lineup) -> None:
        self.lock.check()
        write_whole(self.folder / f"lineups/{lineup.step:06d}.json", lineup.model_dump_json().encode())

    def lineup(self, step: int) -> Lineup:
        return _read(self.folder / f"lineups/{step:06d}.json", Lineup)

    def lineups(self, first: int = 1) -> Iterator[Lineup]:
        return map(self.lineup, takewhile(lambda k: is_there(self.folder / f"lineups/{k:06d}.json"), count(first)))

    def best_step(self) -> int | None:
        """Of the checkpoints, the one with the highest held-out reward, and the latest of equals."""
        saved = self.checkpoints.steps()
        scores = [(result.total.reward or 0.0, step) for step, result in self.evaluations().items() if step in saved]
        return max(scores)[1] if scores else None

    def prune(self, keep_checkpoints: int, keep_rollouts: int, look_back: int = 0) -> None:
        """Keep the latest checkpoints and the best, the latest rollouts, and every batch since a latest checkpoint.

        An update may `look_back` at the rollouts of so many before it.
        """
        saved = self.checkpoints.steps()
        self.checkpoints.prune(keep_checkpoints, [self.best_step() or 0])
        last = min(saved[-keep_checkpoints:][0] - look_back, saved[-1] - keep_rollouts)
        for folder in (self.folder / "rollouts").glob("train-*") if last > 0 else ():
            if int(folder.name.removeprefix("train-")) <= last:
                remove(folder)

    def remove_weights(self) -> None:
        """Those that were on their way to an engine. The folder may hold a user's files too."""
        for version in list((folder := self.folder / "weights").glob("version-*")):
            remove(version)
        if not is_remote(folder):
            with suppress(OSError):
                folder.rmdir()

    def rollout_path(self, rollout_id: str) -> Path:
        return self.folder / "rollouts" / "-".join(rollout_id.split("-")[:2]) / f"{rollout_id}.msgpack"


def group_of(rollout_id: str) -> str:
    """An id is SPLIT-STEP-GROUP-SIBLING, and then -retryN if it is a later attempt."""
    return "-".join(rollout_id.split("-")[:3])


def _order(rollout_id: str) -> tuple[int, ...]:
    step, *rest = map(int, re.findall(r"\d+", rollout_id))
    return step, rollout_id.startswith("eval"), *rest


def _read[Record: BaseModel](path: Path, model: type[Record]) -> Record:
    with _reading(path):
        return model.model_validate_json(path.read_bytes())


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise BadInput(f"{path}: this record is missing or damaged: {str(error).partition(chr(10))[0]}") from error
