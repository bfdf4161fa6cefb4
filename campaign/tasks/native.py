"""The native format: one JSON object a line."""

import ast
import json
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

from pydantic import Field

from campaign.inputs import as_scripts, below, misspelt, read_bytes, suggestion
from campaign.tasks.task import Spelt, Task, read_fields
from grading.judge import Rubric
from grading.verifier import Verifier
from sandboxes.harness import Program
from sandboxes.job import Command, FileName
from sandboxes.settings import ServerName
from trees.errors import BadInput
from trees.sections import OneOrMany

KINDS = ["verify", "score", "reward"]


@dataclass(frozen=True)
class RewardFunction:
    name: str
    module: bytes


class TaskLine(Spelt):
    id: str | None = Field(None, min_length=1)
    prompt: str = Field(min_length=1)
    files: dict[FileName, str] = {}
    mcp_servers: dict[ServerName, Command] = {}
    verify_files: dict[FileName, str] = {}
    verify: Command | None = None
    score: Command | None = None
    reward: str | None = None
    rubric: Annotated[list[Annotated[str, Field(pattern=r"\S")]], OneOrMany] = []
    rubric_weight: float = Field(0.5, gt=0, le=1)  # where there is a verifier too
    rubric_files: Annotated[list[FileName], OneOrMany] = []
    solution: Command | None = None
    timeout: float | None = Field(None, gt=0)

    @classmethod
    def checked_keys(cls, given: dict[str, Any]) -> Iterable[str]:
        """A reward function may read fields such as `solutions` or `scores`."""
        has_command = "verify" in given or "score" in given
        return (key for key in given if has_command or key.startswith(("ver", "rub", "prom", "mcp")))


def read_line(data: dict[str, Any], default_id: str, folder: Path, default: RewardFunction | None) -> Task:
    fields = read_fields(TaskLine, data)
    files, verify_files = _files(fields.files), as_scripts(_files(fields.verify_files))
    if len(named := [kind for kind in KINDS if kind in fields.model_fields_set]) > 1:
        raise BadInput(f"a task has one verifier, and this has both {named[0]} and {named[1]}")
    verifier, ours = (
        None,
        {name: value for key, value in data.items() if (name := key.strip().lower()) in TaskLine.model_fields},
    )
    if fields.verify:
        verifier = Verifier("verify", fields.verify, verify_files)
    elif fields.score:
        verifier = Verifier("score", fields.score, verify_files)
    elif function := read_reward(fields.reward, folder) if fields.reward else default:
        verifier = Verifier("reward", function.name, verify_files, function.module, json.dumps(ours | data))
    elif not fields.rubric:
        raise BadInput(
            f"the task needs verify, score, reward or rubric, or the campaign a reward{misspelt(data, KINDS)}"
        )
    rubric = Rubric(tuple(fields.rubric), fields.rubric_weight if verifier else 1.0, tuple(fields.rubric_files))
    return Task(
        fields.id or default_id,
        fields.prompt,
        files,
        verifier,
        Program(fields.solution) if fields.solution else None,
        rubric if fields.rubric else None,
        timeout=fields.timeout,
        servers={name: Program(command) for name, command in fields.mcp_servers.items()},
    )


def _files(files: dict[str, str]) -> dict[str, bytes]:
    for name in files:
        if "/" in name and (clash := next((p for p in map(str, PurePosixPath(name).parents) if p in files), None)):
            raise BadInput(f"files: {clash!r} is both a file and a folder")
    return {name: content.encode() for name, content in files.items()}


@cache
def read_reward(reference: str, folder: Path) -> RewardFunction:
    """`file.py:function`. The file is only parsed here: it runs nowhere but in a sandbox."""
    file, _, name = reference.strip().rpartition(":")
    if not file or not name.isidentifier():
        raise BadInput(f"{reference!r} is not of the form file.py:function")
    path = below(folder, file)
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
