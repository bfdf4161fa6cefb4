"""Checklists: what should come true in each turn of the user's, and at which step it did.

An item is eligible at a step if its prerequisites held before that step and it did not. It pays once, if it comes
true while it is eligible. So every item that is not yet true is asked after each step, and none is asked again.
"""

import asyncio
import json
import re
import shlex
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from graphlib import TopologicalSorter
from itertools import accumulate
from typing import Any

from grading.judge import Judge
from grading.models import ModelFault
from grading.moves import Move, is_named
from grading.verifier import Score, Verifier, score_once
from sandboxes.job import SUPPORT
from sandboxes.sandbox import Sandbox
from trees.messages import Message
from trees.records import Mark
from trees.wire import record

TRANSCRIPT = f"{SUPPORT}/transcript.jsonl"


@record
class Item:
    """It is judged by the first that it has of `call`, `command` and `verify`, or else by a model."""

    id: str
    question: str
    weight: float
    needs: tuple[str, ...] = ()
    required: bool = False  # for the next turn to be sent
    guidance: str = ""  # for the model: when it passes, when it fails, and where to look
    call: str = ""  # a tool that was called with these arguments, and gave no error
    arguments: dict[str, Any] = field(default_factory=dict)
    command: str = ""  # it gets the transcript so far
    verify: str = ""  # it runs once, in the finished workspace

    @property
    def by_model(self) -> bool:
        return not (self.call or self.command or self.verify)

    @property
    def asked(self) -> str:
        return "\n".join(filter(None, [self.question, self.guidance, "Answer Yes or No."]))


@record
class UserTurn:
    text: str
    items: tuple[Item, ...] = ()


class Unjudged(Exception):
    """A judge or a command failed, so the rollout is a fault."""


@dataclass(frozen=True)
class Examiner:
    judge: Judge | None
    sandbox: Sandbox

    async def marks(
        self, turns: Sequence[UserTurn], moves: Sequence[Move], verify: Callable[[str], Awaitable[Score]]
    ) -> tuple[Mark, ...]:
        """One for every item, also of the turns that were never reached."""
        found = await asyncio.gather(*(self._holds(turns, n, turn.items, moves) for n, turn in enumerate(turns)))
        marks: list[Mark] = []
        for number, (turn, holds) in enumerate(zip(turns, found, strict=True)):
            steps = [move.call for move in moves if move.turn == number]
            for item in (item for item in turn.items if item.verify and steps):
                holds |= {item.id: steps[-1]} if _reward(item, await verify(item.verify)) > 0 else {}
            marks += marks_of(number, turn.items, steps, holds)
        return tuple(marks)

    async def may_go_on(self, turns: Sequence[UserTurn], number: int, moves: Sequence[Move]) -> bool:
        required = [item for item in turns[number].items if item.required]
        return len(await self._holds(turns, number, required, moves)) == len(required)

    async def _holds(
        self, turns: Sequence[UserTurn], number: int, items: Sequence[Item], moves: Sequence[Move]
    ) -> dict[str, int]:
        """The call after which each item was first true, if it ever was."""
        transcript, ends = dialogue_of(turns, number, moves)
        own, holds = [move for move in moves if move.turn == number], dict[str, int]()
        for move, end in zip(own, ends, strict=True):
            unmet = [item for item in items if item.id not in holds]
            holds |= {item.id: move.call for item in unmet if item.call and _calls(item, move)}
            if asked := [item for item in unmet if item.by_model]:
                assert self.judge, "a campaign with such an item and no judge is refused"
                try:
                    answers = await self.judge.answers(transcript[:end], [item.asked for item in asked])
                except ModelFault as fault:
                    raise Unjudged(f"The judge failed: {fault}") from fault
                holds |= {item.id: move.call for item, yes in zip(asked, answers, strict=True) if yes}
        for item in (item for item in items if item.command and own):
            score = await score_once(self.sandbox, _stepwise(item.command, transcript, ends), [])
            if (first := int(_reward(item, score))) in ends:
                holds[item.id] = own[ends.index(first)].call
        return holds


def opened_by(turns: Sequence[UserTurn], prompt: str) -> tuple[UserTurn, ...]:
    """With the first message as the agent got it."""
    return tuple(turn if number else replace(turn, text=prompt) for number, turn in enumerate(turns))


def dialogue_of(turns: Sequence[UserTurn], last: int, moves: Sequence[Move]) -> tuple[list[Message], list[int]]:
    """The messages up to the end of a turn, and how many there are after each of its steps."""
    messages: list[Message] = []
    for number in range(last + 1):
        own = [move for move in moves if move.turn == number]
        messages.append(Message("user", turns[number].text))
        ends = list(accumulate((1 + len(move.results) for move in own), initial=len(messages)))[1:]
        messages += [message for move in own for message in (move.reply, *move.results)]
    return messages, ends


def marks_of(turn: int, items: Sequence[Item], steps: Sequence[int], holds: dict[str, int]) -> Iterator[Mark]:
    """The workspace is seen only at the end, so for an item about it, prerequisites need only hold by then."""
    for item in items:
        opens = None
        if all(need in holds for need in item.needs):
            later = (step for step in steps if all(step > holds[need] for need in item.needs))
            opens = next(later, steps[-1] if item.verify and steps else None)
        yield Mark(turn, item.id, item.weight, opens, holds.get(item.id))


def depths(items: Sequence[Item]) -> dict[str, int]:
    """The longest line of prerequisites before each item. It raises `CycleError` if there is none."""
    needs, found = {item.id: item.needs for item in items}, dict[str, int]()
    for name in TopologicalSorter(needs).static_order():
        found[name] = max((found[need] + 1 for need in needs[name]), default=0)
    return found


def fits(given: Any, wanted: Any) -> bool:
    """A mapping may have further keys. Values are compared as text or numbers, whatever their case."""
    if isinstance(wanted, dict):
        return isinstance(given, dict) and all(key in given and fits(given[key], wanted[key]) for key in wanted)
    if isinstance(wanted, list | tuple):
        return isinstance(given, list | tuple) and len(given) == len(wanted) and all(map(fits, given, wanted))
    if type(given) in (int, float) and re.fullmatch(r"-?\d+(\.\d+)?", str(wanted)):
        return given == (float if "." in str(wanted) else int)(wanted)
    return str(given).strip().casefold() == str(wanted).strip().casefold()


def _calls(item: Item, move: Move) -> bool:
    return any(is_named(name, item.call) and fits(arguments, item.arguments) for name, arguments in move.worked)


def _stepwise(command: str, transcript: Sequence[Message], ends: Sequence[int]) -> Verifier:
    """One sandbox for all the steps. It prints the first of `ends` at which the command passed, or else 0."""
    script = f"""for end in {" ".join(map(str, ends))}; do
        head -n $end {TRANSCRIPT} | bash -c {shlex.quote(command)} >&2
        case $? in 0) echo $end; exit ;; 126 | 127) exit ;; esac
    done; echo 0"""
    lines = "".join(
        json.dumps(message.as_openai() | {"content": message.content}, ensure_ascii=False) + "\n"
        for message in transcript
    )
    return Verifier("score", script, {TRANSCRIPT: lines.encode()})


def _reward(item: Item, score: Score) -> float:
    if score.reward is None:
        raise Unjudged(f"The item {item.id} could not be judged: {score.output.strip()[-400:]}")
    return score.reward
