"""Get a set of rollouts done: those in the ledger stand, the rest run, and faults are tried again."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace

from campaign.ledger import Ledger
from campaign.plan import Assignment
from campaign.progress import Progress
from campaign.summaries import Summary

ATTEMPTS = 3


class Dispatcher:
    def __init__(
        self, roll_out: Callable[[Assignment], Awaitable[Summary]], ledger: Ledger, progress: Progress
    ) -> None:
        self._roll_out, self._ledger, self._progress = roll_out, ledger, progress

    async def finish(self, assignments: Sequence[Assignment]) -> list[Summary]:
        """The last attempt at each assignment, all of which belong to one update or evaluation not yet made."""
        recorded = set(self._ledger.rollout_ids(assignments[0].split, assignments[0].step))
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(self._finish(assignment, recorded)) for assignment in assignments]
        return [task.result() for task in tasks]

    async def _finish(self, assignment: Assignment, recorded: set[str]) -> Summary:
        first = 0
        while (name := _name(assignment, first)) in recorded:
            if (summary := Summary.of(self._ledger.rollout(name))).stands:
                return summary
            first += 1  # an earlier start's attempts do not count against this one's
        for attempt in range(first, first + ATTEMPTS):
            summary = await self._roll_out(replace(assignment, id=_name(assignment, attempt)))
            self._progress.rollout(summary)
            if summary.outcome != "fault":
                break
        return summary


def _name(assignment: Assignment, attempt: int) -> str:
    return f"{assignment.id}-retry{attempt}" if attempt else assignment.id
