"""Where checkpoints lie, and how one appears or goes in a single step."""

import secrets
from collections.abc import Collection
from pathlib import Path

from trees.storage import is_remote, matching, remove, sync, write_whole

WHOLE = "whole"  # object storage cannot rename, so there this file is written last and removed first


class Checkpoints:
    """`step-N` folders. Whatever `steps` does not list is debris from a crash."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def steps(self) -> list[int]:
        paths = (
            (p.parent for p in matching(self.folder, f"step-*/{WHOLE}"))
            if is_remote(self.folder)
            else matching(self.folder, "step-*")
        )
        return sorted(int(name) for name in (path.name.removeprefix("step-") for path in paths) if name.isdigit())

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:06d}"

    def begin(self, step: int) -> Path:
        """A folder to fill, and then `commit`."""
        whole = set(map(self.path, self.steps()))
        for debris in set(self.folder.glob("step-*" if is_remote(self.folder) else ".partial*")) - whole:
            remove(debris)
        return self.path(step) if is_remote(self.folder) else self._scratch()

    def commit(self, filled: Path, step: int) -> None:
        if is_remote(filled):
            write_whole(filled / WHOLE, b"")
            return
        for path in [*filled.rglob("*"), filled]:
            sync(path)
        filled.rename(self.path(step))
        sync(self.folder)

    def prune(self, keep: int, spare: Collection[int] = ()) -> None:
        """All but the latest `keep`, and those to `spare`."""
        for old in (self.path(step) for step in self.steps()[:-keep] if step not in spare):
            if is_remote(old):
                (old / WHOLE).unlink()
            remove(old if is_remote(old) else old.rename(self._scratch()))

    def _scratch(self) -> Path:
        """Each has a name of its own, so a writer that we have given up on cannot touch a later one."""
        return self.folder / f".partial-{secrets.token_hex(4)}"
