"""The native format: one JSON object a line."""

import ast
import json
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from campaign.documents import Document
from campaign.inputs import as_scripts, below, misspelt, read_bytes, suggestion
from campaign.tasks.checklists import read_items
from campaign.tasks.task import Spelt, Task, read_fields
from campaign.tasks.tools import read_tools
from grading.checklist import UserTurn
from grading.judge import Rubric
from grading.verifier import Verifier
from sandboxes.harness import Program
from sandboxes.job import Command, FileName
from sandboxes.settings import ServerName
from trees.errors import BadInput
from trees.sections import OneOrMany
from worlds.blueprint import Blueprint
from worlds.simulated import Simulation
from worlds.stack import Call, Calls, Stack, dump
from worlds.workspace import BASH
from worlds.world import Action

KINDS = ["verify", "score", "reward"]
IN_WORLD = "Reach the goal, with your tools."
MAX_TURNS = 200
_ENTANGLED = re.compile(
    r"""["'`$({\\#]|<<|\|\||\|\s*\n|\b(cd|pushd|export|source|set|umask|if|for|while|until|case)\b"""
)


@dataclass(frozen=True)
class RewardFunction:
    name: str
    module: bytes


class TaskLine(Spelt):
    id: str | None = Field(None, min_length=1)
    prompt: str = Field(min_length=1)  # in a world, its first observation follows
    files: dict[FileName, str] = {}
    mcp_servers: dict[ServerName, Command] = {}
    verify_files: dict[FileName, str] = {}
    verify: Command | None = None
    score: Command | None = None
    reward: str | None = None
    rubric: Annotated[list[Annotated[str, Field(pattern=r"\S")]], OneOrMany] = []
    rubric_weight: float = Field(0.5, gt=0, le=1)  # where there is a verifier too
    rubric_files: Annotated[list[FileName], OneOrMany] = []
    solution: Any = None
    checklist: list[Any] = []
    wrappers: Stack = []
    timeout: float | None = Field(None, gt=0)

    @classmethod
    def checked_keys(cls, given: dict[str, Any]) -> Iterable[str]:
        """A reward function may read fields such as `solutions` or `scores`."""
        has_command = "verify" in given or "score" in given
        return (key for key in given if has_command or key.startswith(("ver", "rub", "prom", "mcp")))


class TurnFields(Spelt):
    model_config = ConfigDict(extra="forbid")

    user: str = Field(min_length=1)
    checklist: list[Any] = []


class Surroundings(BaseModel):
    """Apart from `TaskLine`, since a reward function's own fields may well look like these."""

    world: str | None = None
    tools: Any = None
    system: str = ""
    turns: list[Annotated[TurnFields, BeforeValidator(lambda v: {"user": v} if isinstance(v, str) else v)]] = []
    kind: Any = ""


class InWorld(Spelt):
    world: str
    seed: int | None = Field(None, ge=0, lt=1 << 63)
    options: dict[str, Any] = {}


def read_line(
    data: dict[str, Any], default_id: str, folder: Path, default: RewardFunction | None, checklisted: bool = False
) -> Task:
    """The campaign may have a `default` reward, or checklists."""
    around = read_fields(Surroundings, data)
    fields = read_fields(TaskLine, {"prompt": IN_WORLD} | data if around.world else data)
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
    elif function := read_reward(fields.reward, folder) if fields.reward else None if around.world else default:
        verifier = Verifier("reward", function.name, verify_files, function.module, json.dumps(ours | data))
    turns, world = _turns(fields, around), _world(data, around, folder)
    if verifier and around.world:
        raise BadInput(f"{verifier.kind}: a task in a world is scored by that world")
    if not (verifier or fields.rubric or around.world or any(turn.items for turn in turns) or checklisted):
        needs = "verify, score, reward, rubric, checklist or world"
        raise BadInput(f"the task needs {needs}, or the campaign a reward{misspelt(data, KINDS)}")
    solution, actions = _solution(fields.solution, bool(world))
    rubric = Rubric(
        tuple(fields.rubric), fields.rubric_weight if verifier or around.world else 1.0, tuple(fields.rubric_files)
    )
    return Task(
        fields.id or default_id,
        fields.prompt,
        files,
        verifier,
        solution,
        rubric if fields.rubric else None,
        timeout=fields.timeout,
        servers={name: Program(command) for name, command in fields.mcp_servers.items()},
        turns=turns,
        system=around.system,
        world=world,
        wrappers=dump(fields.wrappers),
        actions=actions,
        kind=str(around.kind),
    )


def _turns(fields: TaskLine, around: Surroundings) -> tuple[UserTurn, ...]:
    if not fields.checklist and not around.turns:
        return ()
    if len(around.turns) >= MAX_TURNS:
        raise BadInput(f"turns: a task may have {MAX_TURNS}")
    document, given = Document(None, {(): ""}), [(fields.prompt, fields.checklist, ("checklist",))]
    given += [(turn.user, turn.checklist, ("turns", i, "checklist")) for i, turn in enumerate(around.turns)]  # type: ignore[misc]
    return tuple(UserTurn(text, read_items(document, items, key, key == given[-1][2])) for text, items, key in given)


def _world(data: dict[str, Any], around: Surroundings, folder: Path) -> Blueprint | None:
    if around.world and around.tools:
        raise BadInput("tools: a world brings its own")
    if around.world:
        fields = read_fields(InWorld, data)
        return Blueprint(fields.world, json.dumps(fields.options), fields.seed)
    tools = around.tools and read_tools(Document(None, {(): ""}), around.tools, ("tools",), folder)
    return Blueprint.simulated(Simulation(tools)) if tools else None


def _solution(value: Any, in_world: bool) -> tuple[Program | None, tuple[Action, ...]]:
    """As one program, and as actions. A command is cut into those only where that cannot change what it means."""
    if value is None:
        return None, ()
    shape: Any = Calls if isinstance(value, list | dict) else Command
    given = Document(None, {(): ""}).read(shape, value, ("solution",))
    if in_world:
        return None, tuple(call.action for call in (given if isinstance(given, list) else [Call.of_text(given)]))
    if isinstance(given, str):
        program, commands = given, [given] if _ENTANGLED.search(given) else re.split(r"&&|\n", given)
    else:
        commands = [str(next(iter(call.arguments.values()), "")) for call in given]
        program = "\n".join(f"bash -c {shlex.quote(command)}" for command in commands)
    return Program(program), tuple(Action(BASH, {"command": one.strip()}) for one in commands if one.strip())


def _files(files: dict[str, str]) -> dict[str, bytes]:
    for name in files:
        if "/" in name and (clash := next((p for p in map(str, PurePosixPath(name).parents) if p in files), None)):
            raise BadInput(f"files: {clash!r} is both a file and a folder")
    return {name: content.encode() for name, content in files.items()}


def read_reward(reference: str, folder: Path) -> RewardFunction:
    """It runs nowhere but in a sandbox."""
    return RewardFunction(*read_definition(reference, folder, "function"))


@cache
def read_definition(reference: str, folder: Path, kind: str) -> tuple[str, bytes]:
    """The name in `file.py:name`, and the file. That is only parsed here."""
    file, _, name = reference.strip().rpartition(":")
    if not file or not name.isidentifier():
        raise BadInput(f"{reference!r} is not of the form file.py:{kind}")
    path = below(folder, file)
    module = read_bytes(path, limit_mb=16)
    try:
        nodes = list(ast.walk(ast.parse(module)))
    except (SyntaxError, ValueError) as error:
        raise BadInput(f"{path}:{getattr(error, 'lineno', 1)}: {error.args[0]}") from error
    defined = [node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    defined += [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    if name not in defined:
        raise BadInput(f"{path} defines no {kind.lower()} {name}{suggestion(name, defined)}")
    return name, module
