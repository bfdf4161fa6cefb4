"""Find the tasks in a file or a folder, and know each one's format by its files."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from campaign.inputs import at, entries, listing
from campaign.tasks import clawgym, dialogues, harbor, native, pinchbench, scenarios
from campaign.tasks.task import Task, Unsupported, tidied
from trees.errors import BadInput

MAX_DEPTH = 8
FOLDERS: dict[str, Callable[[Path], Task]] = {  # by a file that marks them
    "task.toml": harbor.read_folder,
    "instruction.md": harbor.read_folder,
    "data_entry.json": clawgym.read_folder,
}

Found = tuple[str, Task | Callable[[], Task]]  # where a task is, and the task or how to read it
Reader = Callable[[dict[str, Any], str, Path], Task]  # of a native line
Stems = dict[str, str]  # the file that each start of default ids belongs to


@contextmanager
def _uncollected() -> Iterator[None]:
    """Going over the tasks again and again in search of garbage would take a third of the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


@_uncollected()
def read_tasks(
    path: Path,
    default_reward: native.RewardFunction | None = None,
    skipped: list[str] | None = None,
    checklisted: bool = False,
    stems: Stems | None = None,
) -> list[Task]:
    """With a list for them, unsupported tasks are noted there and left out. A campaign's sets share `stems`."""
    tasks, places, stems = list[Task](), dict[str, str](), {} if stems is None else stems
    reader = partial(native.read_line, default=default_reward, checklisted=checklisted)
    for place, found in (
        _in_folder(path, reader, stems, set()) if os.path.isdir(path) else _in_file(path, reader, stems)
    ):
        with at(place):
            try:
                task = found if isinstance(found, Task) else found()
            except Unsupported as error:
                if skipped is None:
                    raise BadInput(f"{error}. To go on without such tasks, set skip_unsupported: true") from error
                skipped.append(f"{place}: {error}")
                continue
            if task.id in places:
                raise BadInput(f"id: {task.id!r} is already used at {places[task.id]}")
            _check_files(task.files)
            _check_files(task.verifier.files if task.verifier else {})
        tasks.append(task)
        places[task.id] = place
    if not tasks:
        raise BadInput(
            f"{path}: there are no tasks here" + (f" but unsupported ones: {skipped[-1]}" if skipped else "")
        )
    return tasks


def _in_folder(folder: Path, reader: Reader, stems: Stems, followed: set[str], depth: int = 0) -> Iterator[Found]:
    """A folder is a task, or holds tasks and folders of them. Links may go in circles, so each is followed once."""
    listed = {entry.name: entry for entry in listing(folder) if not entry.name.startswith(".")}
    if mark := next((mark for mark in FOLDERS if mark in listed), None):
        yield str(folder), partial(FOLDERS[mark], folder)
        return
    for name, entry in listed.items():
        if not os.path.isdir(path := folder / name):
            if path.suffix.lower() == ".jsonl" or pinchbench.is_task(path) or scenarios.is_file(path):
                yield from _in_file(path, reader, stems)
        elif name != "assets" and depth < MAX_DEPTH:
            if entry.is_symlink():
                if (target := os.path.realpath(path)) in followed:
                    continue
                followed.add(target)
            yield from _in_folder(path, reader, stems, followed, depth + 1)


def _in_file(path: Path, reader: Reader, stems: Stems) -> Iterator[Found]:
    folder = path.parent
    if path.name in FOLDERS:
        yield str(folder), partial(FOLDERS[path.name], folder)
    elif path.suffix.lower() == ".md":
        yield str(path), partial(pinchbench.read_file, path)
    elif path.suffix.lower() in scenarios.SUFFIXES:
        yield from scenarios.read_file(path, _stem(path, stems))
    else:
        for place, default_id, read in entries(path, _stem(path, stems)):
            yield place, partial(_read_entry, read, default_id, folder, reader)


def _stem(path: Path, stems: Stems) -> str:
    """The file's name, after as many of its folders' as tell it from the files that were read before it."""
    stem, real = path.stem, os.path.realpath(path)
    for folder in Path(os.path.abspath(path)).parents:
        if stems.setdefault(stem, real) == real:
            break
        stem = f"{folder.name}-{stem}"
    return stem


def _read_entry(read: Callable[[], Any], default_id: str, folder: Path, reader: Reader) -> Task:
    if not isinstance(data := read(), dict):
        raise BadInput("a task is a JSON object, one to a line")
    if clawgym.is_line(given := tidied(data)):
        return clawgym.read_line(given, default_id)
    if dialogues.is_line(given):
        return dialogues.read_dialogue(given, default_id, folder).as_task()
    return reader(data, default_id, folder)


def _check_files(files: dict[str, bytes]) -> None:
    for name in files:
        while name := name.rpartition("/")[0]:
            if name in files:
                raise BadInput(f"files: {name!r} is both a file and a folder")
