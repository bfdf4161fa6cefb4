"""Tasks, and their native format: one JSON object a line."""

import ast
import json
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from campaign.inputs import describe, read_bytes, read_text, suggestion
from grading.verifier import Verifier
from sandboxes.job import Command, FileName
from trees.errors import BadInput
from trees.wire import record

MAX_FILE_MB = 4096


@record
class Task:
    id: str
    prompt: str
    files: dict[str, bytes]
    verifier: Verifier
    solution: str | None = None


@record
class RewardFunction:
    name: str
    module: bytes


class TaskLine(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    id: str | None = Field(None, min_length=1)
    prompt: str = Field(min_length=1)
    files: dict[FileName, str] = {}
    verify_files: dict[FileName, str] = {}
    verify: Command | None = None
    score: Command | None = None
    reward: str | None = None
    solution: Command | None = None


def read_tasks(path: Path, default_reward: RewardFunction | None = None) -> list[Task]:
    tasks, lines = list[Task](), dict[str, int]()
    for number, line in enumerate(read_text(path, MAX_FILE_MB).split("\n"), 1):
        if not line.strip():
            continue
        try:
            task = _read_task(line, f"{path.stem}-{len(tasks) + 1}", path.parent, default_reward)
            if lines.setdefault(task.id, number) != number:
                raise BadInput(f"id: {task.id!r} is already used on line {lines[task.id]}")
        except BadInput as error:
            raise BadInput(f"{path}:{number}: {error}") from error
        tasks.append(task)
    if not tasks:
        raise BadInput(f"{path}: the file holds no tasks")
    return tasks


def _read_task(line: str, default_id: str, folder: Path, default_reward: RewardFunction | None) -> Task:
    try:
        data: Any = json.loads(line)
    except json.JSONDecodeError as error:
        raise BadInput(f"not valid JSON at column {error.colno}: {error.msg}. Each task takes one line") from error
    except (ValueError, RecursionError) as error:
        raise BadInput("a number is too long, or the task is nested too deeply") from error
    if not isinstance(data, dict):
        raise BadInput("a task is a JSON object, one to a line")
    given = {key.strip().lower(): value for key, value in data.items() if value is not None}
    try:
        fields = TaskLine.model_validate(given)
        files, verify_files = _files(fields.files), _files(fields.verify_files)
    except ValidationError as error:
        problem = error.errors()[0]
        hint = _misspelt(given, [str(problem["loc"][0])]) if problem["type"] == "missing" else ""
        raise BadInput(f"{problem['loc'][0]}: {describe(problem)}{hint}") from error

    kinds = ["verify", "score", "reward"]
    if len(named := [kind for kind in kinds if kind in given]) > 1:
        raise BadInput(f"a task has one verifier, and this has both {named[0]} and {named[1]}")
    if fields.verify:
        verifier = Verifier("verify", fields.verify, verify_files)
    elif fields.score:
        verifier = Verifier("score", fields.score, verify_files)
    elif function := read_reward(fields.reward, folder) if fields.reward else default_reward:
        verifier = Verifier("reward", function.name, verify_files, function.module, line)
    else:
        raise BadInput(f"the task needs verify, score or reward, or the campaign a reward{_misspelt(given, kinds)}")
    return Task(fields.id or default_id, fields.prompt, files, verifier, fields.solution)


def _files(files: dict[str, str]) -> dict[str, bytes]:
    for name in files:
        if "/" in name and (clash := next((p for p in map(str, PurePosixPath(name).parents) if p in files), None)):
            raise BadInput(f"files: {clash!r} is both a file and a folder")
    return {name: content.encode() for name, content in files.items()}


def _misspelt(given: dict[str, Any], wanted: list[str]) -> str:
    hints = (f". It has {key}{hint}" for key in given if (hint := suggestion(key, wanted)))
    return next(hints, "")


@cache
def read_reward(reference: str, folder: Path) -> RewardFunction:
    """`file.py:function`. The file is only parsed here: it runs nowhere but in a sandbox."""
    file, _, name = reference.strip().rpartition(":")
    if not file or not name.isidentifier():
        raise BadInput(f"{reference!r} is not of the form file.py:function")
    path = folder / Path(file).expanduser()
    module = read_bytes(path, limit_mb=16)
    try:
        nodes = list(ast.walk(ast.parse(module)))
    except (SyntaxError, ValueError) as error:
        raise BadInput(f"{path}:{getattr(error, 'lineno', 1)}: {error.args[0]}") from error
    defined = [node.name for node in nodes if isinstance(node, ast.FunctionDef)]
    defined += [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    if name not in defined:
        raise BadInput(f"{path} defines no function {name}{suggestion(name, defined)}")
    return RewardFunction(name, module)
