"""Reading users' files, and saying what is wrong with them."""

import json
import os
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from pydantic_core import ErrorDetails

from trees.errors import BadInput

MAX_FOLDER_MB = 512


class Slip(ValueError):
    def __init__(self, key: str, meant: str) -> None:
        super().__init__(f"{key}: unknown key. Did you mean {meant}?")
        self.key, self.meant = key, meant


def below(folder: Path, name: str | Path) -> Path:
    """A path as a user wrote it, with `~` for their home."""
    return folder / os.path.expanduser(name)


def read_bytes(path: Path, limit_mb: int, within: Path | None = None) -> bytes:
    """A task that was downloaded must not bring in the host's files by a link: `within` is where it may lead."""
    try:
        if within and not path.resolve().is_relative_to(within.resolve()):
            raise BadInput(f"{path}: this is a link that leads out of {within}")
        if path.exists() and not path.is_file():
            raise BadInput(f"{path}: this is not a file")
        if path.stat().st_size > limit_mb << 20:
            raise BadInput(f"{path}: the file is over the limit of {limit_mb} MB")
        return path.read_bytes()
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from error


def read_folder_files(folder: Path, within: Path) -> dict[str, bytes]:
    """Every file below a folder, by its path from there. A missing folder is an empty one."""
    files, size = {}, 0
    for path in sorted(folder.rglob("*")):
        if path.is_symlink() or not path.is_dir():
            content = files[path.relative_to(folder).as_posix()] = read_bytes(path, MAX_FOLDER_MB, within)
            if (size := size + len(content)) > MAX_FOLDER_MB << 20:
                raise BadInput(f"{folder}: the folder is over the limit of {MAX_FOLDER_MB} MB")
    return files


def as_scripts(files: Mapping[str, bytes]) -> dict[str, bytes]:
    """Saved on Windows, a shell script would fail on its first line."""
    bare = {name: content.removeprefix(b"\xef\xbb\xbf") for name, content in files.items()}
    scripts = (name for name, content in bare.items() if name.endswith(".sh") or content.startswith(b"#!"))
    return dict(files) | {name: bare[name].replace(b"\r\n", b"\n") for name in scripts}


def parse_json(text: str, advice: str = "") -> Any:
    try:
        data = json.loads(text)
        if "\\ud" in text.lower():
            json.dumps(data, ensure_ascii=False).encode()
        return data
    except UnicodeError as error:
        raise BadInput("a string holds half of a surrogate pair, which is no character") from error
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in text else ""
        raise BadInput(f"not valid JSON at {line}column {error.colno}: {error.msg}{advice}") from error
    except (ValueError, RecursionError) as error:
        raise BadInput("a number is too long, or the JSON is nested too deeply") from error


def read_text(path: Path, limit_mb: int) -> str:
    data = read_bytes(path, limit_mb)
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}:{line}: the file is not UTF-8. Save it as UTF-8") from error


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
