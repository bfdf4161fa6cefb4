"""Find the tasks in a file or a folder, and know each one's format by its files."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from campaign.inputs import parse_json, read_text
from campaign.tasks import clawgym, harbor, native, pinchbench
from campaign.tasks.task import Task, Unsupported
from trees.errors import BadInput

MAX_FILE_MB, MAX_DEPTH = 4096, 8
FOLDERS: dict[str, Callable[[Path], Task]] = {  # by a file that marks them
    "task.toml": harbor.read_folder,
    "instruction.md": harbor.read_folder,
    "data_entry.json": clawgym.read_folder,
}

Found = tuple[str, Callable[[], Task]]  # where a task is, and how to read it


def read_tasks(
    path: Path, default_reward: native.RewardFunction | None = None, skipped: list[str] | None = None
) -> list[Task]:
    """With a list for them, unsupported tasks are noted there and left out."""
    tasks, places = list[Task](), dict[str, str]()
    for place, read in _find(path, default_reward) if path.is_dir() else _in_file(path, default_reward):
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


def _find(folder: Path, reward: native.RewardFunction | None, depth: int = 0) -> list[Found]:
    """A folder is a task, or holds tasks and folders of them."""
    if own := _as_task(folder):
        return own
    found: list[Found] = []
    for entry in sorted(
        entry for entry in folder.iterdir() if not entry.name.startswith(".") and entry.name != "assets"
    ):
        if entry.is_dir():
            found += _find(entry, reward, depth + 1) if depth < MAX_DEPTH else []
        elif entry.suffix.lower() == ".jsonl" or pinchbench.is_task(entry):
            found += _in_file(entry, reward)
    return found


def _as_task(folder: Path) -> list[Found]:
    read = next((read for mark, read in FOLDERS.items() if (folder / mark).exists()), None)
    return [(str(folder), partial(read, folder))] if read else []


def _in_file(path: Path, reward: native.RewardFunction | None) -> Iterator[Found]:
    if path.name in FOLDERS and path.exists():
        yield from _as_task(path.parent)
    elif path.suffix.lower() == ".md":
        yield str(path), partial(pinchbench.read_file, path)
    else:
        lines = (
            (number, line) for number, line in enumerate(read_text(path, MAX_FILE_MB).split("\n"), 1) if line.strip()
        )
        for count, (number, line) in enumerate(lines, 1):
            yield f"{path}:{number}", partial(_read_line, line, f"{path.stem}-{count}", path.parent, reward)


def _read_line(line: str, default_id: str, folder: Path, reward: native.RewardFunction | None) -> Task:
    if not isinstance(data := parse_json(line, ". Each task takes one line"), dict):
        raise BadInput("a task is a JSON object, one to a line")
    if clawgym.is_line(data):
        return clawgym.read_line(data, default_id)
    return native.read_line(data, default_id, folder, reward)
