"""The rollouts of each update. If the campaign adapts they depend on its past, and the ledger keeps the choice."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from itertools import count, groupby

from campaign.health import check_scores
from campaign.ledger import Ledger, group_of
from campaign.lineups import Entry, Lineup
from campaign.plan import Assignment, Plan
from campaign.rigging import Rigging
from campaign.summaries import Summary
from campaign.weighting import Weighting
from trees.records import Split
from trees.storage import write_whole
from worlds.rigger import Rig

CANDIDATES = 0.5  # the most of an update's groups that they may take
OBSERVED = 16  # tasks at a time, since their rollouts are in memory


class Curriculum:
    def __init__(self, plan: Plan, ledger: Ledger, rigging: Rigging | None = None) -> None:
        self._plan, self._settings, self._ledger, self._rigging = plan, plan.settings, ledger, rigging
        self._weighting, self._rigs = Weighting(plan.settings.checklist, ledger), dict[str, Rig]()
        self._last, self._turn = Lineup(step=0), asyncio.Lock()

    async def training(self, step: int, made: int) -> list[Assignment]:
        """`made` is the number of updates in the ledger. Steps are asked for in order."""
        if not self._settings.adapts:
            return self._plan.training(step)
        async with self._turn:
            await asyncio.to_thread(self._catch_up)
            if self._last.step < step:
                lineup = Lineup(step=step, draws=self._last.draws, observed=max(made, self._last.observed))
                for update in map(self._ledger.update, range(self._last.observed + 1, made + 1)):
                    self._weighting.count(update)
                    lineup.tuned |= await asyncio.to_thread(self._weighting.tune, update.step)
                    await self._observe(update.step, update.rollouts, lineup)
                self._weighting.tuned |= lineup.tuned
                self._send_candidates(lineup, int(CANDIDATES * self._settings.tasks_per_step))
                while len(lineup.entries) < self._settings.tasks_per_step:
                    self._add(lineup, self._plan.draw(lineup.draws).id, self._plan.harness(lineup.draws).name)
                    lineup.draws += 1
                self._keep(lineup)
        return self._assignments(self._ledger.lineup(step), "train", self._settings.group_size)

    async def search(
        self, finish: Callable[[Sequence[Assignment]], Awaitable[list[Summary]]], say: Callable[[str], None]
    ) -> None:
        """`arborl rig`: every task as it came, and then each round's candidates, until there are none."""
        assert self._rigging
        size, ids = self._rigging.rigger.settings.rollouts, list[str]()
        self._catch_up()
        for step in count(1):
            if self._last.step < step:
                lineup = Lineup(step=step)
                await self._observe(step - 1, ids, lineup)
                self._send_candidates(lineup, len(self._plan.tasks))
                for number, task in enumerate(self._plan.tasks if step == 1 else ()):
                    self._add(lineup, task.id, self._plan.harness(number).name)
                self._keep(lineup)
            if not (lineup := self._ledger.lineup(step)).entries:
                break
            say(f"round {step}: {len(lineup.entries)} {'variants' if step > 1 else 'tasks'}, {size} rollouts of each")
            summaries = await finish(self._assignments(lineup, "rig", size))
            if step == 1:  # later, a variant may be the cause
                check_scores("the first round", summaries)
            ids = [summary.id for summary in summaries]
        variants = {task: json.loads(rig.variant) for task, rig in self._rigs.items() if rig.variant}
        write_whole(self._ledger.variants, json.dumps(variants, indent=1).encode())
        say(f"{len(variants)} of {len(self._plan.tasks)} tasks have a variant")
        say(f"To train on them, set variants={self._ledger.variants}")

    def _catch_up(self) -> None:
        """With what an earlier start decided."""
        for lineup in self._ledger.lineups(self._last.step + 1):
            if self._settings.checklist.easy_first:
                for step in range(self._last.observed + 1, lineup.observed + 1):
                    self._weighting.count(self._ledger.update(step))
            self._rigs |= lineup.rigs
            self._weighting.tuned |= lineup.tuned
            self._last = lineup
            if self._rigging:
                self._rigging.rigger.candidates = lineup.candidates

    async def _observe(self, step: int, rollout_ids: Sequence[str], lineup: Lineup) -> None:
        if not (rigging := self._rigging) or not rollout_ids:
            return
        groups = (list(ids) for _, ids in groupby(rollout_ids, group_of))
        by_task: dict[str, list[tuple[str, list[str]]]] = {}
        for entry, ids in zip(self._ledger.lineup(step).entries, groups, strict=True):
            by_task.setdefault(entry.task, []).append((entry.variant, ids))
        waiting = iter(by_task)

        async def observe() -> None:
            for task in waiting:
                rig = lineup.rigs[task] = self._rigs.setdefault(task, Rig())
                for variant, ids in by_task[task]:
                    (group,) = await asyncio.to_thread(self._ledger.groups, ids)
                    trials = await rigging.observe(rig, variant, group)
                    lineup.trials += trials

        await asyncio.gather(*(observe() for _ in range(OBSERVED)))

    def _send_candidates(self, lineup: Lineup, most: int) -> None:
        waiting = [(task, rig) for task, rig in self._rigs.items() if rig.candidate is not None and not rig.sent]
        for task, _ in sorted(waiting, key=lambda pair: pair[1].search[-1].step)[:most]:
            self._add(lineup, task, self._plan.harness(f"{task} {lineup.step}").name)

    def _add(self, lineup: Lineup, task: str, harness: str) -> None:
        variant = (rig := self._rigs.get(task) or Rig()).variant
        if rig.candidate is not None and not rig.sent:
            lineup.rigs[task], rig.sent, variant = rig, True, rig.candidate
        adapts = self._settings.checklist.adapts
        weights = self._weighting.weights(self._plan.by_id[task], lineup.step) if adapts else []
        lineup.entries.append(Entry(task=task, harness=harness, variant=variant, weights=weights))

    def _keep(self, lineup: Lineup) -> None:
        lineup.candidates = self._rigging.rigger.candidates if self._rigging else 0
        self._ledger.write_lineup(lineup)
        self._last = lineup

    def _assignments(self, lineup: Lineup, split: Split, size: int) -> list[Assignment]:
        plan, assignments = self._plan, []
        for number, entry in enumerate(lineup.entries):
            task = plan.by_id[entry.task]
            if list(map(len, entry.weights)) == [len(turn.items) for turn in task.turns]:  # unless it has been edited
                turns = (
                    replace(turn, items=tuple(replace(item, weight=w) for item, w in zip(turn.items, own, strict=True)))
                    for turn, own in zip(task.turns, entry.weights, strict=True)
                )
                task = replace(task, turns=tuple(turns))
            harness = next(harness for harness in plan.harnesses if harness.name == entry.harness)
            assignments += plan.group(split, lineup.step, number, task, harness, size, entry.variant)
        return assignments
