"""The first stage of a rollout: the harness works on the task, in its sandbox and its world."""

import time
from dataclasses import field, replace
from functools import partial

from campaign.plan import Assignment
from campaign.tasks.task import Task
from campaign.worlds import layers, parts_of, task_job, world_of
from grading.checklist import opened_by
from proxy.recorder import Access, Recording
from proxy.responder import Sampling
from sandboxes.harness import TO_WORLD, harness_job, outcome_of, server_path, traits_of
from sandboxes.inside.mcp_client import SERVER
from sandboxes.job import Finished, SandboxFault
from sandboxes.presets.preset import Briefing
from sandboxes.sandbox import Sandbox
from trees.filters import filter_calls
from trees.records import Call, Outcome
from trees.wire import record
from worlds.blueprint import Supplies
from worlds.idiom import Idiom
from worlds.play import Play, Played
from worlds.rules import FINISH
from worlds.stack import load
from worlds.steering import Script, Terms
from worlds.workspace import WorkspaceWorld
from worlds.world import Observation, Prepared, Provoked, World, WorldFault, closing
from worlds.wrappers import Contracted

KEPT_OUTPUT = 8000  # characters, from the end


@record
class Episode:
    """One run of the harness."""

    outcome: Outcome
    detail: str
    output: str
    calls: tuple[Call, ...]
    seconds: float
    engine_seconds: float
    opening: Observation = field(default_factory=Observation)  # these five are of its world
    log: tuple[Played, ...] = ()
    score: float | None = None
    staged: tuple[Prepared, ...] = ()
    broke: str = ""  # how it failed, if the agent brought that about

    def played_by_call(self) -> dict[int, list[Played]]:
        found: dict[int, list[Played]] = {}
        for played in self.log:
            found.setdefault(played.call, []).append(played)
        return found


async def run_episodes(
    assignment: Assignment, supplies: Supplies, proxy: Recording, sampling: Sampling
) -> tuple[tuple[Episode, ...], tuple[bytes, ...]]:
    """One, unless tasks are chained, and the workspace of each. They share the timeout, and a fault ends them."""
    ended, left = list[tuple[Episode, bytes]](), assignment.timeout
    parts = parts_of(assignment.task, load(assignment.task.wrappers), assignment.others)
    for number, (task, stack) in enumerate(parts):
        part = replace(assignment, task=task, timeout=max(left, 0.001))
        world = world_of(task, stack, assignment.others, supplies)
        run = HarnessRun(part, world, supplies.sandbox, proxy, sampling)
        ended.append(await run.episode(f"{assignment.seed} {assignment.id}" + f" {number}" * bool(number)))
        if ended[-1][0].outcome == "fault":
            break
        left -= run.own_seconds
    episodes, workspaces = zip(*ended, strict=True)
    return episodes, workspaces


class HarnessRun:
    """Of the assignment's harness on its task, which is in this world."""

    def __init__(
        self, assignment: Assignment, world: World, sandbox: Sandbox, proxy: Recording, sampling: Sampling
    ) -> None:
        self._assignment, self._task, self._harness = assignment, assignment.task, assignment.harness
        self._world, self._sandbox, self._proxy, self._sampling = world, sandbox, proxy, sampling
        self._play: Play | None = None
        self.own_seconds = 0.0  # that count against the agent

    async def episode(self, seed: str) -> tuple[Episode, bytes]:
        """Also returns the workspace."""
        started, world, opening = time.monotonic(), self._world, Observation()
        access, finished, score, fault, broke = None, None, None, "", ""
        try:
            async with closing(world):
                opening = await world.reset(world_seed := self._assignment.world_seed(self._task))
                signs, script = traits_of(self._harness).side_signs, self._script(world_seed, opening)
                access = await self._proxy.open(seed, signs, self._assignment.group, script)
                finished = await self._run(access, opening)
                if self._play and self._play.fault:
                    raise self._play.fault
                if self._task.world and self._task.world.scores:
                    score = await world.evaluate()
        except (SandboxFault, WorldFault) as error:
            fault, broke = ("", str(error)) if finished and isinstance(error, Provoked) else (str(error), "")
        finally:
            capture = access and await self._proxy.close(access.key)
        outcome, detail = _ending(finished) if finished else ("fault", "")
        if fault := (capture and capture.fault) or fault:
            outcome, detail = "fault", fault
        elif capture and capture.interrupted and outcome in ("crashed", "timeout"):
            outcome, detail = "fault", f"{detail}, after the proxy was restarted"
        output, workspace = (finished.output[-KEPT_OUTPUT:], finished.workspace) if finished else ("", b"")
        calls, sampling = (filter_calls(capture.calls, self._harness.train), capture.seconds) if capture else ((), 0.0)
        log = tuple(self._play.log) if self._play else ()
        seconds = time.monotonic() - started
        of_world = opening, log, score, tuple(world.staged()), broke
        return Episode(outcome, detail or broke, output, calls, seconds, sampling, *of_world), workspace

    async def _run(self, access: Access, opening: Observation) -> Finished:
        task, sampling, servers = self._task, self._sampling, self._assignment.servers | self._task.servers
        *_, base = layers(self._world)
        job = base.hand_over() if isinstance(base, WorkspaceWorld) else task_job(task, 0, self._sandbox)
        if task.world:
            from worlds.serving import serve  # MCP's library takes half a second to import

            self._play = Play(self._world, task.world.max_steps, partial(self._proxy.latest, access.key), opening.image)
            job, servers = replace(job, world=partial(serve, self._play)), servers | {SERVER: TO_WORLD}

        async def extra_time() -> float:
            return await self._proxy.waited(access.key) + (await self._play.seconds() if self._play else 0.0)

        prompt, paths = prompt_of(task, opening), {name: server_path(name) for name in servers}
        briefing = Briefing(prompt, access.key, sampling.context_length, sampling.max_new_tokens, paths, task.system)
        job = replace(job, timeout=self._assignment.timeout, proxy_port=access.port, extra_time=extra_time)
        async with self._sandbox.turn_to_start() as on_call:
            job, started = replace(job, on_call=on_call), time.monotonic()
            finished = await self._sandbox.run(harness_job(self._harness, job, briefing, servers))
        if self._play or self._assignment.others:  # this also waits for the world's last step
            self.own_seconds = time.monotonic() - started - await extra_time()
        return finished

    def _script(self, seed: int, opening: Observation) -> Script | None:
        """None if the proxy has nothing to do but record."""
        task, traits = self._task, traits_of(self._harness)
        terms = tuple(filter(None, (_terms(layer, only_finish=bool(task.world)) for layer in layers(self._world))))
        staged = tuple(self._world.staged())
        turns = opened_by(task.turns, prompt_of(task, opening)) if len(task.turns) > 1 else ()
        idiom = Idiom.of(traits)
        script = Script(idiom, self._harness.train, seed, terms, bool(task.world), staged, turns)
        return script if terms or turns or any(one.shown for one in staged) else None


def prompt_of(task: Task, opening: Observation) -> str:
    return "\n\n".join(filter(None, [task.prompt, opening.text]))


def _terms(layer: World, only_finish: bool) -> Terms | None:
    """A world enforces its contracts itself, but it cannot see the agent finish."""
    if not isinstance(layer, Contracted):
        return None
    rules = layer.enforcer.rules
    kept = [
        r
        for r in rules
        if not only_finish or r.python or FINISH.name in (r.block, r.fail, r.require_first and r.before)
    ]
    return Terms(tuple(rule.model_dump_json() for rule in kept), tuple(layer.attempts)) if kept else None


def _ending(finished: Finished) -> tuple[Outcome, str]:
    outcome = outcome_of(finished)
    detail = "" if outcome == "completed" else f"the harness {finished.ending}"
    if outcome == "crashed" and (said := finished.stderr.strip()):
        detail += f": {said.splitlines()[-1][:200]}"
    return outcome, detail
