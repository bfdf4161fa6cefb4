"""Find the tasks in a file or a folder, and know each one's format by its files."""

import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from campaign.inputs import parse_json, read_text
from campaign.tasks import clawgym, dialogues, harbor, native, pinchbench, scenarios
from campaign.tasks.task import Task, Unsupported
from trees.errors import BadInput

MAX_FILE_MB, MAX_DEPTH = 4096, 8
FOLDERS: dict[str, Callable[[Path], Task]] = {  # by a file that marks them
    "task.toml": harbor.read_folder,
    "instruction.md": harbor.read_folder,
    "data_entry.json": clawgym.read_folder,
}

Found = tuple[str, Callable[[], Task]]  # where a task is, and how to read it
Reader = Callable[[dict[str, Any], str, Path], Task]  # of a native line


def read_tasks(
    path: Path,
    default_reward: native.RewardFunction | None = None,
    skipped: list[str] | None = None,
    checklisted: bool = False,
) -> list[Task]:
    """With a list for them, unsupported tasks are noted there and left out."""
    tasks, places = list[Task](), dict[str, str]()
    reader = partial(native.read_line, default=default_reward, checklisted=checklisted)
    for place, read in _find(path, reader) if path.is_dir() else _in_file(path, reader):
        try:
            task = read()
            if places.setdefault(task.id, place) != place:
                raise BadInput(f"id: {task.id!r} is already used at {places[task.id]}")
            tasks.append(task)
        except Unsupported as error:
            if skipped is None:
                raise BadInput(f"{place}: {error}. To go on without such tasks, set skip_unsupported: true") from error
            skipped.append(f"{place}: {error}")
        except BadInput as error:
            raise BadInput(str(error) if str(error).startswith(place) else f"{place}: {error}") from error
    if not tasks:
        raise BadInput(
            f"{path}: there are no tasks here" + (f" but unsupported ones: {skipped[-1]}" if skipped else "")
        )
    return tasks


def _find(folder: Path, reader: Reader, depth: int = 0) -> list[Found]:
    """A folder is a task, or holds tasks and folders of them."""
    if own := _as_task(folder):
        return own
    found: list[Found] = []
    for entry in sorted(
        entry for entry in folder.iterdir() if not entry.name.startswith(".") and entry.name != "assets"
    ):
        if entry.is_dir():
            found += _find(entry, reader, depth + 1) if depth < MAX_DEPTH else []
        elif entry.suffix.lower() == ".jsonl" or pinchbench.is_task(entry) or scenarios.is_file(entry):
            found += _in_file(entry, reader)
    return found


def _as_task(folder: Path) -> list[Found]:
    read = next((read for mark, read in FOLDERS.items() if (folder / mark).exists()), None)
    return [(str(folder), partial(read, folder))] if read else []


def _in_file(path: Path, reader: Reader) -> Iterator[Found]:
    if path.name in FOLDERS and path.exists():
        yield from _as_task(path.parent)
    elif path.suffix.lower() == ".md":
        yield str(path), partial(pinchbench.read_file, path)
    elif path.suffix.lower() in scenarios.SUFFIXES:
        yield from ((place, partial(_as_it_is, task)) for place, task in scenarios.read_file(path))
    else:
        for place, default_id, read in entries(path):
            yield place, partial(_read_entry, read, default_id, path.parent, reader)


def entries(path: Path) -> Iterator[tuple[str, str, Callable[[], Any]]]:
    """Of JSON Lines, or of one JSON list: each one's place, an id for it, and how to read it."""
    text = read_text(path, MAX_FILE_MB)
    if re.match(r"\s*(\[\s*\{|\{\s*\n)", text):  # no line of JSON Lines begins so
        try:
            listed = parse_json(text)
        except BadInput as error:
            raise BadInput(f"{path}: {error}") from error
        found = (
            (f"{path}: entry {count}", partial(_as_it_is, one))
            for count, one in enumerate(listed if isinstance(listed, list) else [listed], 1)
        )
    else:
        lines = ((number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip())
        found = (
            (f"{path}:{number}", partial(parse_json, line, ". Each task takes one line")) for number, line in lines
        )
    return ((place, f"{path.stem}-{count}", read) for count, (place, read) in enumerate(found, 1))


def _read_entry(read: Callable[[], Any], default_id: str, folder: Path, reader: Reader) -> Task:
    if not isinstance(data := read(), dict):
        raise BadInput("a task is a JSON object, one to a line")
    if clawgym.is_line(data):
        return clawgym.read_line(data, default_id)
    if dialogues.is_line(data):
        return dialogues.read_dialogue(data, default_id, folder).as_task()
    return reader(data, default_id, folder)


def _as_it_is(value: Any) -> Any:
    return value
