"""Where checkpoints lie, and how one appears or goes in a single step."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class Checkpoints:
    """`step-N` folders. One that exists is whole; anything else here is debris from a crash."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def steps(self) -> list[int]:
        names = (path.name.removeprefix("step-") for path in self.folder.glob("step-*"))
        return sorted(int(name) for name in names if name.isdigit())

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:06d}"

    @contextmanager
    def writing(self, step: int, keep: int) -> Iterator[Path]:
        """Yield a folder to fill. Older checkpoints go only once the new one is safely on disk."""
        scratch = self.folder / ".partial"
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(parents=True)
        try:
            yield scratch
            for path in [*scratch.rglob("*"), scratch]:
                sync(path)
            scratch.rename(self.path(step))
            sync(self.folder)
            for old in self.steps()[:-keep]:
                shutil.rmtree(self.path(old).rename(scratch))
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
