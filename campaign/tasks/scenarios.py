"""Scenarios in YAML: the tool calls that a task takes. Each mix of a scenario's variables is one task."""

import json
import math
import random
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field

from campaign.documents import Document, Key, read_document
from campaign.inputs import read_text, suggestion
from campaign.tasks.checklists import MAX_ITEMS, Texts, read_items
from campaign.tasks.conditions import Condition
from campaign.tasks.task import Spelt, Task
from campaign.tasks.tools import NAME, guessed_tools, read_tools
from grading.checklist import Item, UserTurn
from worlds.blueprint import Blueprint
from worlds.simulated import ScenarioStep, Simulation
from worlds.toolbox import toolbox_of
from worlds.world import Action

SUFFIXES = (".yaml", ".yml")
MAX_TASKS = 100_000  # from one scenario
Seconds = Annotated[float, Field(ge=0, le=300)]
_PLACEHOLDER = re.compile(r"\{([^\W\d]\w*)\}")


class Fields(Spelt):
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)


class StepFields(Fields):
    call: str = Field(pattern=f"^{NAME.pattern}$")
    id: str | None = None
    params: dict[str, Any] | None = None
    reply: Any = None
    condition: str | None = None
    weight: float = Field(1.0, gt=0, le=1e9)
    failure_modes: Texts = ()
    failure_rate: float = Field(0.2, ge=0, lt=1)
    delay: Annotated[tuple[Seconds, Seconds], BeforeValidator(lambda v: v if isinstance(v, list) else [v, v])] = (0, 0)


class ScenarioFields(Fields):
    task: str = Field(min_length=1)
    id: str | None = None
    system: str = ""
    variables: dict[str, Any] | None = None
    samples: int | None = Field(None, ge=1, le=MAX_TASKS)  # of all the mixes
    steps: list[StepFields] = Field(min_length=1, max_length=MAX_ITEMS)
    tools: Any = None
    checklist: list[Any] = []


def is_file(path: Path) -> bool:
    """In a folder of tasks, other YAML is left alone."""
    text = read_text(path, 64).lower() if path.suffix.lower() in SUFFIXES else ""
    return bool(re.search(r"\btask[\"']?\s*:", text) and re.search(r"\bcall[\"']?\s*:", text))


def read_file(path: Path, stem: str) -> Iterator[tuple[str, Task]]:
    """Each task, with the place of its scenario."""
    if (document := read_document(path)).value is None:
        raise document.error((), "the file is empty")
    listed = enumerate(document.value) if isinstance(document.value, list) else [(0, document.value)]
    for number, value in listed:
        key = (number,) if isinstance(document.value, list) else ()
        fields = document.read(ScenarioFields, value, key)
        scenario = Scenario(document, key, fields, fields.id or f"{stem}-{number + 1}", path.parent)
        yield from ((document.place(key), task) for task in scenario.tasks())


class Scenario:
    def __init__(self, document: Document, key: Key, fields: ScenarioFields, name: str, folder: Path) -> None:
        self._document, self._key, self._fields, self._name = document, key, fields, name
        self._tools = fields.tools and read_tools(document, fields.tools, (*key, "tools"), folder)
        self._conditions: dict[int, Condition] = {}
        self._choices = {k: v if isinstance(v, list) else [v] for k, v in (fields.variables or {}).items()}
        if empty := next((name for name, values in self._choices.items() if not values or None in values), None):
            raise self._error("it has no value", "variables", empty)
        for i, step in ((i, step) for i, step in enumerate(fields.steps) if step.condition):
            try:
                condition = self._conditions[i] = Condition(step.condition or "")
                for variable, values in ({} if fields.variables else condition.cases()).items():
                    self._choices[variable] = list(dict.fromkeys(self._choices.get(variable, []) + values))
            except (ValueError, RecursionError) as error:
                raise self._error(str(error), "steps", i, "condition") from error

    def tasks(self) -> Iterator[Task]:
        total, samples = math.prod(map(len, self._choices.values())), self._fields.samples
        if total > (1 << 62 if samples else MAX_TASKS):
            raise self._error(f"there are too many mixes. Set samples, to at most {MAX_TASKS}", "variables")
        numbers = random.Random(self._name).sample(range(total), min(samples, total)) if samples else range(total)
        for count, number in enumerate(numbers, 1):
            variables = {}
            for name, values in reversed(self._choices.items()):
                number, position = divmod(number, len(values))
                variables[name] = values[position]
            yield self._task(f"{self._name}-{count}", variables)

    def _task(self, task_id: str, variables: dict[str, Any]) -> Task:
        fields, every = self._fields, [self._step(i, variables) for i in range(len(self._fields.steps))]
        if not (kept := [i for i in range(len(every)) if self._applies(i, variables)]):
            raise self._error(f"no step is left when {json.dumps(variables, ensure_ascii=False)}", "steps")
        actions = [Action(step.call, step.arguments) for step in every]
        toolbox = toolbox_of(tools := self._tools or guessed_tools(actions))
        for i, action in enumerate(actions):
            if objection := toolbox.objection(action):
                raise self._error(objection + suggestion(action.name, set(toolbox.by_name) - {action.name}), "steps", i)
        steps, prompt = tuple(every[i] for i in kept), str(self._filled(fields.task, variables, "task"))
        asked = {name: variables[name] for condition in self._conditions.values() for name in condition.names}
        turn = UserTurn(_with_details(prompt, asked, steps), self._items(kept, every, variables))
        return Task(
            task_id,
            turn.text,
            {},
            None,
            turns=(turn,),
            system=fields.system,
            world=Blueprint.simulated(Simulation(tools, steps=steps)),
            actions=tuple(actions[i] for i in kept),
            kind=self._name,
        )

    def _items(self, kept: list[int], steps: list[ScenarioStep], variables: dict[str, Any]) -> tuple[Item, ...]:
        """The scenario's own items, and one for each step, which needs the step before."""
        given, calls = self._fields.steps, [step.call for step in steps]
        ids = [one.id or one.call + f"-{i + 1}" * (calls.count(one.call) > 1) for i, one in enumerate(given)]
        items, absent = [], [name for i, name in enumerate(ids) if i not in kept]
        for item in self._filled(self._fields.checklist, variables, "checklist"):
            item = dict[str, Any](weight=1) | (item if isinstance(item, dict) else {"question": item})
            for name in (name for name in ("needs", "dependence") if name in item):
                needs = item[name] if isinstance(item[name], list) else [item[name]]
                item[name] = [need for need in needs if need not in absent]
            items.append(item)
        for before, i in zip([None, *kept], kept, strict=False):
            needs = [] if before is None else [ids[before]]
            call = {"call": calls[i], "arguments": steps[i].arguments}
            items.append({"id": ids[i], "weight": given[i].weight, "needs": needs} | call)
        return read_items(self._document, items, (*self._key, "checklist"))

    def _step(self, i: int, variables: dict[str, Any]) -> ScenarioStep:
        step = self._fields.steps[i]
        reply = self._filled(step.reply, variables, "steps", i, "reply")
        reply = reply if reply is None or isinstance(reply, str) else json.dumps(reply, ensure_ascii=False)
        arguments = {k: self._filled(v, variables, "steps", i, "params", k) for k, v in (step.params or {}).items()}
        if empty := next((name for name, value in arguments.items() if value is None), None):
            raise self._error("it has no value. Put a space after each colon", "steps", i, "params", empty)
        return ScenarioStep(step.call, arguments, reply, step.failure_modes, step.failure_rate, step.delay)

    def _applies(self, i: int, variables: dict[str, Any]) -> bool:
        try:
            return i not in self._conditions or self._conditions[i].holds(variables)
        except (ValueError, RecursionError) as error:
            raise self._error(str(error), "steps", i, "condition") from error

    def _filled(self, value: Any, variables: Mapping[str, Any], *key: str | int) -> Any:
        def named(name: str) -> Any:
            if name not in variables:
                raise self._error(f"{{{name}}} is not among the variables{suggestion(name, variables)}", *key)
            return variables[name]

        if isinstance(value, list):
            return [self._filled(inner, variables, *key, i) for i, inner in enumerate(value)]
        if isinstance(value, dict):
            if list(value.values()) == [None] and min(value) in variables:  # YAML's reading of {name} without quotes
                return variables[min(value)]
            return {
                k: v if k in ("command", "verify") else self._filled(v, variables, *key, k) for k, v in value.items()
            }
        if not isinstance(value, str):
            return value
        whole = _PLACEHOLDER.fullmatch(value)
        return named(whole[1]) if whole else _PLACEHOLDER.sub(lambda found: str(named(found[1])), value)

    def _error(self, cause: str, *key: str | int) -> Exception:
        return self._document.error((*self._key, *key), cause)


def _with_details(prompt: str, variables: dict[str, Any], steps: tuple[ScenarioStep, ...]) -> str:
    """The agent is told what it needs and could learn neither from the task nor from an earlier reply."""
    details, known = list[str](), prompt
    for wanted, reply in [(variables, None), *((step.arguments, step.reply) for step in steps)]:
        for name, value in wanted.items():
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            if isinstance(value, bool) or not re.search(rf"(?<!\w){re.escape(text)}(?!\w)", known, re.IGNORECASE):
                details.append(f"{name}: {text}")
        known = "\n".join([known, reply or "", *details])
    return "\n".join([prompt, *dict.fromkeys(details)])
