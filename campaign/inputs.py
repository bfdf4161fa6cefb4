"""Reading users' files, and saying what is wrong with them."""

import os
import re
import stat
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from pydantic_core import ErrorDetails, from_json

from trees.errors import BadInput

MAX_FOLDER_MB, MAX_ENTRIES_MB = 512, 4096
Entry = tuple[str, str, Callable[[], Any]]  # its place, an id for it, and how to read it
_WHOLE_JSON = re.compile(rb"\s*(\[\s*[{\]]|\{\s*\n)")  # no line of JSON Lines begins so
_JSON_CAUSES = {
    "hex escape": "a string holds half of a surrogate pair, which is no character",
    "recursion limit": "the JSON is nested too deeply",
}


class Slip(ValueError):
    def __init__(self, key: str, meant: str) -> None:
        super().__init__(f"{key}: unknown key. Did you mean {meant}?")
        self.key, self.meant = key, meant


def below(folder: Path, name: str | Path) -> Path:
    """A path as a user wrote it, with `~` for their home."""
    raw = os.fsencode(name)
    if b"\0" in raw or len(raw) > 2048 or max(map(len, raw.split(b"/"))) > 255:
        raise BadInput(f"{str(name)!r:.60} is too long for a path, or holds a NUL")
    return folder / os.path.expanduser(name)


@contextmanager
def at(place: object) -> Iterator[None]:
    """Bad input met inside is put down to this place, unless it names it already."""
    try:
        yield
    except OSError as error:
        raise BadInput(f"{place}: {error.strerror}") from error
    except BadInput as error:
        if str(error).startswith((f"{place}:", f"{place}/")):
            raise
        raise BadInput(f"{place}: {error}") from error


def read_bytes(path: Path | str, limit_mb: int, within: Path | None = None) -> bytes:
    """A task that was downloaded must not bring in the host's files by a link: `within` is where it may lead."""
    with at(path), _opened(path, limit_mb, within) as file:
        return file.read()


def read_text(path: Path, limit_mb: int, within: Path | None = None) -> str:
    return _decoded(read_bytes(path, limit_mb, within), path)


def _opened(path: Path | str, limit_mb: int, within: Path | None = None) -> BinaryIO:
    if "\0" in str(path):
        raise BadInput("a path cannot hold a NUL")
    if within and leads_out(path, within):
        raise BadInput(f"this is a link that leads out of {within}")
    if not stat.S_ISREG((status := os.stat(path)).st_mode):
        raise BadInput("this is not a file")
    if status.st_size > limit_mb << 20:
        raise BadInput(f"the file is over the limit of {limit_mb} MB")
    return open(path, "rb")


def _decoded(data: bytes, path: Path, line: int = 1) -> str:
    try:
        return (data := data.removeprefix(BOM_UTF8)).decode()
    except UnicodeDecodeError as error:
        line += data.count(b"\n", 0, error.start)
        raise BadInput(f"{path}:{line}: the file is not UTF-8. Save it as UTF-8") from error


def leads_out(path: Path | str, folder: Path) -> bool:
    """Resolving a path is slow, so that is left out where plain names lead from the folder to it."""
    inner, outer = str(path), str(folder)
    while len(inner) > len(outer) and not inner.endswith("..") and not os.path.islink(inner):
        inner = inner.rpartition("/")[0]
    return inner != outer and not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def name_of(folder: Path) -> str:
    """Of the folder itself, if this is a link to it or is `.`."""
    return (folder.resolve() if folder.name in ("", "..") or folder.is_symlink() else folder).name


def listing(folder: Path | str) -> list[os.DirEntry[str]]:
    with at(folder), os.scandir(folder) as found:
        listed = sorted(found, key=lambda entry: entry.name)
    if odd := next((one for one in listed if os.fsencode(one.name).decode(errors="replace") != one.name), None):
        raise BadInput(f"{folder}: the name {os.fsencode(odd.name)!r} is not UTF-8")
    return listed


def entries_below(
    folder: Path, skips: Callable[[str], bool] = lambda _: False
) -> Iterator[tuple[str, os.DirEntry[str]]]:
    """All but the folders, in order, each with its path from there. A folder that it `skips` is not opened."""
    waiting = [(entry.name, entry) for entry in reversed(listing(folder))]
    while waiting:
        name, entry = waiting.pop()
        if skips(entry.name):
            continue
        if entry.is_dir(follow_symlinks=False):
            waiting += [(f"{name}/{inner.name}", inner) for inner in reversed(listing(entry.path))]
        else:
            yield name, entry


def read_folder_files(folder: Path, within: Path) -> dict[str, bytes]:
    """Every file below a folder, by its path from there. A missing folder is an empty one."""
    files, size = {}, 0
    for name, entry in entries_below(folder) if os.path.isdir(folder) else ():
        content = files[name] = read_bytes(entry.path, MAX_FOLDER_MB, within)
        if (size := size + len(content)) > MAX_FOLDER_MB << 20:
            raise BadInput(f"{folder}: the folder is over the limit of {MAX_FOLDER_MB} MB")
    return files


def as_scripts(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Saved on Windows, a shell script would fail on its first line."""
    bare = {name: content.removeprefix(BOM_UTF8) for name, content in files.items()}
    scripts = (name for name, content in bare.items() if name.endswith(".sh") or content.startswith(b"#!"))
    return dict(files) | {name: bare[name].replace(b"\r\n", b"\n") for name in scripts}


def parse_json(text: str, advice: str = "") -> Any:
    """It may nest 200 deep, which is less than whatever later copies or sends it can take."""
    try:
        return from_json(text)
    except ValueError as error:
        cause, _, place = str(error).rpartition(" at ")
        place = place if "\n" in text else place.removeprefix("line 1 ")
        known = (ours for theirs, ours in _JSON_CAUSES.items() if theirs in cause)
        raise BadInput(next(known, f"not valid JSON at {place}: {cause}{advice}")) from error


def entries(path: Path, stem: str = "") -> Iterator[Entry]:
    """Of one JSON list, or of JSON Lines, which are read one at a time."""
    stem, advice = stem or path.stem, ". The file is one JSON list, or has one entry to a line"
    with at(path), _opened(path, MAX_ENTRIES_MB) as file:
        is_whole = _WHOLE_JSON.match(file.read(4096).removeprefix(BOM_UTF8))
        file.seek(0)
        if is_whole:
            listed = parse_json(_decoded(file.read(), path), advice)
            listed = listed if isinstance(listed, list) else [listed]
            for i in range(len(listed)):
                yield f"{path}: entry {i + 1}", f"{stem}-{i + 1}", partial(listed.__getitem__, i)
            return
        lines = ((number, _decoded(line, path, number).rstrip()) for number, line in enumerate(file, 1))
        for count, (number, line) in enumerate((pair for pair in lines if pair[1]), 1):
            yield f"{path}:{number}", f"{stem}-{count}", partial(parse_json, line, advice)


def suggestion(word: str, choices: Iterable[str]) -> str:
    nearest = get_close_matches(word.lower(), list(choices), n=1)
    return f". Did you mean {nearest[0]}?" if nearest else ""


def misspelt(given: Iterable[str], wanted: list[str]) -> str:
    return next((f". It has {key}{hint}" for key in given if (hint := suggestion(key, wanted))), "")


def describe(problem: ErrorDetails) -> str:
    if problem["type"] == "missing":
        return "this is required"
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])
    message = "it should be a mapping of settings" if problem["type"] == "model_type" else problem["msg"]
    return f"{message[0].lower() if message[1].islower() else message[0]}{message[1:]}, not {problem['input']!r:.60}"
