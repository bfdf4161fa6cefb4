"""Do a user's task, by the command line and else on the screen. Each attempt is stored as a rollout.

A request has no verifier, so its rollouts have no reward, and nothing trains on them, until the user gives a verdict.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Literal

from assistant.guards import GuardedCommands, GuardedScreen, Permit, quoted
from assistant.questions import Questions
from assistant.settings import Offer, User
from campaign.episodes import Episode, HarnessRun
from campaign.ledger import Ledger
from campaign.plan import Assignment
from campaign.rollouts import assemble, transcript_of
from campaign.setup import Setup
from campaign.tasks.task import Task
from campaign.worlds import task_job, world_of
from grading.checklist import Examiner
from grading.verifier import Score
from proxy.recorder import Recorder
from proxy.responder import Responder
from sandboxes.harness import traits_of
from trees.errors import BadInput, Failure
from trees.records import Rollout
from trees.storage import matching, write_whole
from worlds.blueprint import Supplies
from worlds.idiom import Idiom
from worlds.stack import Contract
from worlds.steering import Script, Steering
from worlds.workspace import WorkspaceWorld
from worlds.world import Observation, World
from worlds.wrappers import Contracted

Route = Literal["auto", "command line", "screen"]
HAND_OVER = "SCREEN"
OFFER = f"If this needs a screen, and cannot be done by the command line, reply only {HAND_OVER}."
ARCHIVES = "[0-9]" * 9 + ".tar"  # named by their tasks' numbers
KEPT_WORKSPACES, VERDICT_SECONDS, SAID_CHARACTERS = 20, 24 * 3600.0, 4000


class GuardedRun(HarnessRun):
    """With the proxy's hook filled even if there is no contract."""

    def _script(self, seed: int, opening: Observation) -> Script:
        return super()._script(seed, opening) or Script(Idiom.of(traits_of(self._harness)), self._harness.train)


@dataclass(frozen=True)
class Attempt:
    rollout: Rollout
    said: str
    handed_over: bool = False


class Agent:
    def __init__(self, offer: Offer, setup: Setup, supplies: Supplies, responder: Responder) -> None:
        self._offer, self._setup, self._supplies, self._responder = offer, setup, supplies, responder
        self._ledger = Ledger(setup.settings.run_dir)
        self._workspaces = self._ledger.folder / "workspaces"
        used = [int(name.split("-")[2]) for name in self._ledger.rollout_ids()]
        # Rollouts may have been deleted.
        used += [int(path.stem) for path in matching(self._workspaces, f"*/{ARCHIVES}")]
        self._numbers = count(1 + max(used, default=0))

    async def do(self, user: User, questions: Questions, request: str, route: Route) -> str:
        """Returns the report."""
        if route == "screen" and not user.screen:
            raise BadInput("this user has been given no screen")
        number, permit = next(self._numbers), Permit(questions, request, self._offer.settings.harmless)
        task, attempts = Task(f"{user.name}-{number}", request, {}, None), list[Attempt]()
        goes_on = route == "screen"
        if route != "screen":
            has_choice = route == "auto" and bool(user.screen)
            offered = replace(task, prompt=f"{request}\n\n{OFFER}") if has_choice else task
            attempts.append(first := await self._by_command_line(user, number, offered, permit))
            gave_up = first.handed_over or first.rollout.outcome in ("crashed", "timeout")
            goes_on = has_choice and gave_up and not permit.asked  # or what cannot be undone might be done twice
        if goes_on:
            attempts.append(await self._on_screen(user, number, task, permit))
        last = attempts[-1].rollout
        route_taken = ", then ".join(attempt.rollout.kind for attempt in attempts)
        lines = [f"Task {number}, by {route_taken}: {last.outcome}. {last.detail}".strip(), permit.refusal]
        lines += [f"From the agent, unchecked: {quoted(attempts[-1].said[-SAID_CHARACTERS:])}"]
        if last.outcome != "fault" and not permit.refusal:
            # A hand-over shares the verdict, so that the choice of route trains. A failure before it does not.
            ids = [attempt.rollout.id for attempt in attempts if attempt.handed_over or attempt is attempts[-1]]
            question = f"Did task {number} do what you asked? That was {quoted(request[:300])}"
            try:
                await questions.pose(question, VERDICT_SECONDS, partial(self._reward, ids))
                lines += ["Nothing has verified this. The user has been sent codes with which to say if it is right."]
            except Failure as failure:
                lines += [f"Nothing has verified this, and {failure}."]
        return "\n".join(filter(None, lines))

    async def _by_command_line(self, user: User, number: int, task: Task, permit: Permit) -> Attempt:
        sandbox, folder = self._supplies.sandbox, self._workspaces / user.name
        saved, task = sorted(matching(folder, ARCHIVES)), replace(task, kind="command line")
        job = task_job(task, 0, sandbox)
        job = replace(job, workspace=saved[-1].read_bytes()) if saved else replace(job, files=user.files)
        assignment, world = self._assignment(number, 0, task), WorkspaceWorld(sandbox, job, _unscored)
        episode, workspace = await self._run(assignment, world, partial(GuardedCommands, permit=permit))
        rollout = self._store(assignment, episode)
        if workspace and episode.outcome != "fault":
            write_whole(folder / f"{number:09d}.tar", workspace)
            for path in saved[: 1 - KEPT_WORKSPACES]:
                path.unlink()
        ending = [message.content for message in transcript_of(episode.calls)[-2:]]
        handed_over = bool(ending) and ending[-1].strip(" \n.`*").upper() == HAND_OVER
        return Attempt(rollout, "\n".join(ending if len(episode.calls) > 1 else ending[1:]), handed_over)

    async def _on_screen(self, user: User, number: int, task: Task, permit: Permit) -> Attempt:
        assert user.screen
        devices = self._supplies.pools[user.screen.name].settings
        task = replace(task, world=user.screen, kind="screen")
        assignment = self._assignment(number, 1, task)
        world = GuardedScreen(world_of(task, [], {}, self._supplies), devices.grid, permit)
        episode, _ = await self._run(assignment, world, Steering)
        return Attempt(self._store(assignment, episode, world.score), "\n".join(world.taken))

    def _assignment(self, number: int, route: int, task: Task) -> Assignment:
        plan = self._offer.plan
        return plan.group("train", 1, number, task, plan.harnesses[route], 2)[route]

    async def _run(self, assignment: Assignment, world: World, hook: Callable[..., Steering]) -> tuple[Episode, bytes]:
        setup, sandbox = self._setup, self._supplies.sandbox
        for wrapper in setup.settings.wrappers:
            assert isinstance(wrapper, Contract), "the others shape training, and are left out"
            world = Contracted(world, wrapper.contract, sandbox)
        hooks = partial(hook, sandbox=sandbox, referee=Examiner(None, sandbox).may_go_on)
        async with Recorder(self._responder, setup.secrets.variables, None, hooks) as proxy:
            run = GuardedRun(assignment, world, sandbox, proxy, setup.sampling)
            return await run.episode(f"{assignment.seed} {assignment.id}")

    def _store(self, assignment: Assignment, episode: Episode, completion: float | None = None) -> Rollout:
        score = Score(None, "") if episode.outcome == "fault" else Score(0, "Unverified.", completion=completion)
        self._ledger.write_rollout(rollout := replace(assemble(assignment, [episode], score), reward=None))
        return rollout

    def _reward(self, ids: list[str], yes: bool) -> str:
        verdict = f"The user says that it {'did' if yes else 'did not do'} what they asked."
        for rollout in map(self._ledger.rollout, ids):
            self._ledger.write_rollout(replace(rollout, reward=float(yes), verifier_output=verdict))
        return f"Recorded. {verdict}"


async def _unscored(workspace: bytes) -> Score:
    return Score(None, "only the user can score this")
