"""Reading users' files, and saying what is wrong with them."""

from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path

from pydantic_core import ErrorDetails

from trees.errors import BadInput


def read_bytes(path: Path, limit_mb: int) -> bytes:
    try:
        if path.exists() and not path.is_file():
            raise BadInput(f"{path}: this is not a file")
        if path.stat().st_size > limit_mb << 20:
            raise BadInput(f"{path}: the file is over the limit of {limit_mb} MB")
        return path.read_bytes()
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}") from error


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


def describe(problem: ErrorDetails) -> str:
    if problem["type"] == "missing":
        return "this is required"
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])
    message = "it should be a mapping of settings" if problem["type"] == "model_type" else problem["msg"]
    return f"{message[0].lower()}{message[1:]}, not {problem['input']!r:.60}"
