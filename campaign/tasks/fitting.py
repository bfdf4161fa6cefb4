"""What a campaign file adds to its tasks: their worlds, checklists and wrappers."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from campaign.devices import check_devices, on_device
from campaign.documents import DATA_KEYS, Document, Key, Style, read_document
from campaign.file import CampaignFile
from campaign.inputs import suggestion
from campaign.tasks.checklists import read_items
from campaign.tasks.native import read_definition
from campaign.tasks.task import Task
from campaign.worlds import chain_problem
from grading.checklist import UserTurn
from sandboxes.inside.mcp_client import SERVER
from worlds.blueprint import Blueprint
from worlds.stack import Stack, dump, load

BY_ID = Style(lambda key: not key, lambda key: any(part in DATA_KEYS for part in key[1:]))


def fitted(file: CampaignFile, *sets: list[Task]) -> list[list[Task]]:
    """The first set is the one that trains."""
    settings, ids = file.settings, {task.id for tasks in sets for task in tasks}
    check_devices(file)
    worlds = {name: _blueprint(file, name) for name in settings.worlds}
    checklists = _by_task(settings.checklist.file, ids, read_items)
    variants = _by_task(settings.variants, ids, lambda document, *place: document.read(Stack, *place))

    def fit(task: Task) -> Task:
        if (world := task.world) and world.simulation:
            task = replace(task, world=None) if SERVER in settings.mcp_servers else task  # the real one
        elif world:
            if not (named := worlds.get(world.name)):
                cause = f"the task {task.id} is in {world.name!r}, which is not here{suggestion(world.name, worlds)}"
                raise file.error(("worlds",), cause)
            options = json.dumps(json.loads(named.options) | json.loads(world.options))
            task = replace(task, world=replace(named, options=options, seed=world.seed))
            task = on_device(file, task) if named.kind == "devices" else task
        if (items := checklists(task.id)) and not any(turn.items for turn in task.turns):
            *earlier, last = task.turns or (UserTurn(task.prompt),)
            task = replace(task, turns=(*earlier, replace(last, items=items)))
        if not task.has_own_score and not any(turn.items for turn in task.turns):
            raise file.error(("tasks",), f"nothing scores the task {task.id}. It needs a verifier or a checklist")
        return replace(task, wrappers=dump([*load(task.wrappers), *more])) if (more := variants(task.id)) else task

    fitting = [list(map(fit, tasks)) for tasks in sets]
    _check_chains(file, fitting[0])
    return fitting


def _blueprint(file: CampaignFile, name: str) -> Blueprint:
    world = file.settings.worlds[name]
    target, source = getattr(world, world.kind), b""
    if world.devices:  # only what a score depends on: a resumed run may have other devices
        target = world.devices.model_dump_json(include={"actions", "grid"})
    if world.bridge:
        with file.blaming("worlds", name, "bridge"):
            target, source = read_definition(world.bridge, file.folder("worlds", name), "Class")
    return Blueprint(name, json.dumps(world.options), None, world.kind, str(target), world.max_steps, source)


def _by_task(path: Path | None, ids: set[str], read: Callable[[Document, Any, Key], Any]) -> Callable[[str], Any]:
    """From a file that holds one list for all tasks, or a list for each by its id."""
    if not path:
        return lambda _: None
    if not isinstance((document := read_document(path, BY_ID)).value, dict):
        common = read(document, document.value, ())
        return lambda _: common
    if unknown := next((name for name in document.value if name not in ids), None):
        raise document.error((unknown,), f"no task has this id{suggestion(unknown, list(ids)[:10_000])}")
    return {name: read(document, value, (name,)) for name, value in document.value.items()}.get


def _check_chains(file: CampaignFile, tasks: Sequence[Task]) -> None:
    by_id = {task.id: task for task in tasks}
    for task in tasks:
        if problem := chain_problem(task, [*load(task.wrappers), *file.settings.wrappers], by_id):
            raise file.error(("tasks",), f"in the wrappers of {task.id}, {problem}")
