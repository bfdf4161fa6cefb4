"""New weights and merged items, as `arborl checklist tune` and `merge` write them and a campaign's `tuning` takes."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from graphlib import CycleError
from pathlib import Path
from typing import Annotated

from pydantic import Field

from campaign.documents import Style, read_document
from campaign.inputs import suggestion
from campaign.summaries import item_key
from campaign.tasks.task import Task
from grading.checklist import Item, depths
from trees.errors import BadInput
from trees.sections import Section
from trees.storage import is_there


class Changes(Section):
    """Both go by the items' keys."""

    shares: dict[str, Annotated[float, Field(gt=0, le=1e9)]] = Field(default_factory=dict)
    """The items that have a share divide their weight by these numbers."""
    merged: dict[str, str] = Field(default_factory=dict)
    """The id of the item that each becomes part of."""

    def made(self, task: Task) -> Task:
        turns = []
        for number, turn in enumerate(task.turns):
            keys = keys_of(task, number)
            weights = shared_out(turn.items, keys, self.shares)
            items = [replace(item, weight=weight) for item, weight in zip(turn.items, weights, strict=True)]
            for item, key in zip(turn.items, keys, strict=True):
                items = _merged(items, item.id, self.merged[key]) if key in self.merged else items
            turns.append(replace(turn, items=tuple(items)))
        return replace(task, turns=tuple(turns))


def changed(paths: Sequence[Path], *sets: list[Task]) -> list[list[Task]]:
    tasks = (task for own in sets for task in own) if paths else ()
    known = {key for task in tasks for turn in range(len(task.turns)) for key in keys_of(task, turn)}
    for path in paths:
        changes = _read(path)
        if (keys := [*changes.shares, *changes.merged]) and known.isdisjoint(keys):
            raise BadInput(f"{path}: no task has an item {keys[0]!r}{suggestion(keys[0], list(known)[:10_000])}")
        sets = tuple([changes.made(task) for task in own] for own in sets)
    return list(sets)


def changes_in(path: Path) -> Changes:
    """Of a file that is about to be written."""
    try:
        return _read(path) if is_there(path) else Changes()
    except BadInput as error:
        raise BadInput(f"{path}: this is there already, and holds something else. Name another file") from error


def _read(path: Path) -> Changes:
    document = read_document(path, Style(has_names=bool, is_data=lambda _: False))
    return document.read(Changes, document.value, ())


def keys_of(task: Task, turn: int) -> list[str]:
    return [item_key(task.kind or task.id, turn, item.id) for item in task.turns[turn].items]


def shared_out(items: Sequence[Item], keys: Sequence[str], shares: Mapping[str, float]) -> list[float]:
    """The weights of one turn. The items that have shares divide their own weight by them."""
    own = [shares.get(key, 0.0) if item.weight else 0.0 for item, key in zip(items, keys, strict=True)]
    pool = sum(item.weight for item, share in zip(items, own, strict=True) if share)
    return [pool * share / sum(own) if share else item.weight for item, share in zip(items, own, strict=True)]


def _merged(items: list[Item], gone: str, into: str) -> list[Item]:
    """One question asks for both. An item that needs no model costs nothing, and stays."""
    by_id = {item.id: item for item in items}
    first, second = by_id.get(into), by_id.pop(gone, None)
    if not (first and second and first.by_model and second.by_model) or gone == into:
        return items
    by_id[into] = replace(
        first,
        question=f"{first.question} And also: {second.question}",
        guidance="\n".join(filter(None, [first.guidance, second.guidance])),
        weight=first.weight + second.weight,
        needs=first.needs + second.needs,
        required=first.required or second.required,
    )
    merged = []
    for item in by_id.values():
        needs = dict.fromkeys(into if need == gone else need for need in item.needs)
        merged.append(replace(item, needs=tuple(need for need in needs if need != item.id)))
    with suppress(CycleError):  # a third item comes between the two
        depths(merged)
        return merged
    return items
