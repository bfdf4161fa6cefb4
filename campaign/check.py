"""`arborl check`, and the shorter trial before a first update."""

import asyncio
import json
import random
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from campaign.devices import local_pools
from campaign.hardware import describe, lay_out, local_hardware, local_slots
from campaign.opening import model_of
from campaign.plan import Plan
from campaign.progress import plural
from campaign.rollouts import roll_out
from campaign.setup import Secrets, Setup, sandbox_of
from campaign.tasks.task import Task
from campaign.worlds import task_job, world_of
from grading.models import ModelFault
from grading.verifier import Verifier, score_once, score_untouched
from sandboxes.harness import Harness, Program, harness_job, server_path
from sandboxes.job import SandboxFault
from sandboxes.presets.preset import Briefing
from sandboxes.sandbox import Sandbox
from trees.errors import BadInput
from trees.messages import Message
from worlds.blueprint import Supplies
from worlds.stack import load
from worlds.world import WorldFault, closing

Say = Callable[[str], None]
TRIED_FIRST = 4  # solutions, before training
HELLO = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "arborl", "version": "1"}}
GREETING = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": HELLO}) + "\n"


async def check(plan: Plan, sample: int | None, say: Say) -> tuple[int, bool]:
    """Returns the number of problems found, and whether the rest takes a `trial_plan` on the real actors."""
    settings, tasks, secrets = plan.settings, plan.tasks + plan.eval_tasks, Secrets.read(plan.settings)
    say(f"ok: the campaign file, {plural(len(plan.tasks), 'task')} and {len(plan.eval_tasks)} held out")
    if both := {task.id for task in plan.tasks} & {task.id for task in plan.eval_tasks}:
        say(f"note: {len(both)} of the held-out ids are among the training tasks too, such as {min(both)}")
    for line in plan.skipped:
        say(f"skipped: {line}")
    sandbox = sandbox_of(settings, secrets, "check")
    await sandbox.require(plan.needs_images(), plan.installs())
    say(f"ok: the sandbox, by {sandbox.settings.backend}{' and docker' * plan.needs_images()}")
    tried = random.Random(settings.seed).sample(tasks, sample) if sample and sample < len(tasks) else tasks
    async with local_pools(settings, "check") as pools:
        problems = await task_problems(tried, Supplies(sandbox, pools=pools), plan)
    problems += await server_problems(plan, sandbox, tried)
    for problem in problems:
        say(f"problem: {problem}")
    if not problems:
        verified = [task for task in tried if task.verifier]
        solved = sum(bool(task.solution) for task in verified)
        say(f"ok: {plural(len(verified), 'verifier')}, and {plural(solved, 'solution')}")
        if solved < len(verified):
            say(f"note: nothing shows that the {plural(len(verified) - solved, 'task')} with no solution can be solved")
    setup = Setup(settings, model_of(plan), secrets)
    problems += await _try_judge(setup, say)
    if setup.model.shape:
        hardware = local_hardware()
        layout = lay_out(settings, setup.model.shape, hardware, bool(plan.tasks))
        for line in describe(layout, settings, setup.model.shape, hardware, setup.model.context_length):
            say(line)
        if layout.ranks and (hardware.gpus or layout.engine == "vllm"):
            return len(problems), True
    return len(problems) + await _try_harnesses(plan, setup, sandbox, say), False


async def try_solutions(plan: Plan, sandbox: Sandbox, say: Say) -> None:
    """One bad task is worth a line. If most are bad, so is the verifier, and nothing is trained."""
    if broken := await server_problems(plan, sandbox, [task for task in plan.all_tasks() if task.servers][:1]):
        raise BadInput(f"mcp_servers: {broken[0]}")
    solvable = [task for task in plan.tasks if (task.solution and task.verifier) or task.world]
    tried = random.Random(plan.settings.seed).sample(solvable, min(TRIED_FIRST, len(solvable)))
    problems = await task_problems(tried, Supplies(sandbox), plan)
    if 2 * len(problems) > len(tried):
        raise BadInput(
            f"{plan.settings.tasks}: {len(problems)} of the {len(tried)} tasks tried cannot be trained on. "
            f"`arborl check` lists them all. In {problems[0]}"
        )
    for problem in problems:
        say(f"problem: {problem}")


async def task_problems(tasks: Sequence[Task], supplies: Supplies, plan: Plan) -> list[str]:
    sandbox, slots = supplies.sandbox, local_slots(supplies.sandbox.settings)

    async def one(task: Task) -> str | None:
        async with slots:
            try:
                problem = await _task_problem(task, sandbox, plan.timeout(task)) or await _world_problem(
                    task, supplies, plan
                )
            except (SandboxFault, WorldFault) as fault:
                problem = str(fault)
        return problem and f"task {task.id}: {problem.strip()}"

    return list(filter(None, await asyncio.gather(*map(one, tasks))))


async def _task_problem(task: Task, sandbox: Sandbox, timeout: float) -> str | None:
    if not task.verifier:
        return None
    idle = await score_untouched(sandbox, task.verifier, task.files)
    if idle.reward is None:
        return f"its scorer fails, and gives no low score, when the agent does nothing: {_last_lines(idle.output)}"
    if task.verifier.kind == "verify" and not task.solution and "command not found" in idle.output:
        return f"its verifier needs a program that the sandbox lacks: {_last_lines(idle.output)}"
    if idle.reward == 1 and not task.solution:
        return "it is solved already: an agent that does nothing scores 1"
    if not (solution := task.solution):
        return None
    job = task_job(task, timeout, sandbox)
    files, env = task.files | solution.files, {**job.env, **solution.env}
    finished = await sandbox.run(replace(job, command=solution.command, files=files, env=env))
    transcript = [Message("user", task.prompt), Message("assistant", finished.stdout.strip())]
    solved = await score_once(sandbox, task.verifier, transcript, finished.workspace)
    await sandbox.discard(task.place, finished.workspace)
    if solved.reward == idle.reward == 1:
        return "it is solved already: an agent that does nothing scores 1"
    if solved.reward is None or solved.reward <= idle.reward:
        output = _last_lines(finished.output + solved.output)
        return f"its solution scores {solved.reward}, and doing nothing {idle.reward}. {output}"
    return None


async def _world_problem(task: Task, supplies: Supplies, plan: Plan) -> str | None:
    """Its wrappers must leave something to do. Simulated tools were checked as they were read."""
    own = task.world and (task.world.kind in ("gymnasium", "bridge") or task.world.name in supplies.pools)
    if not own and (task.world or not task.wrappers):
        return None
    seed = task.world.seed or 0 if task.world else 0
    async with closing(
        world_of(task, load(task.wrappers) if task.id in plan.by_id else [], plan.by_id, supplies)
    ) as world:
        await world.reset(seed)
        if (idle := await world.evaluate()) >= 1:
            return "it is solved already: an agent that does nothing scores 1"
    if own and task.actions:
        async with closing(world_of(task, [], {}, supplies)) as world:
            await world.reset(seed)
            said = [(await world.step(action.among(world.tools()))).observation.text for action in task.actions]
            if (solved := await world.evaluate()) <= idle:
                return f"its solution scores {solved}, and doing nothing {idle}. {_last_lines(said[-1])}"
    return None


def _last_lines(output: str) -> str:
    return "\n".join(line[:200] for line in output.strip().splitlines()[-4:])


def trial_plan(plan: Plan, folder: Path) -> Plan:
    """Two small updates through each part: kernels, ranks, engines and the way between them. Rewards are noise."""
    short = {"steps": 2, "tasks_per_step": 2, "group_size": 2, "max_staleness": 0, "timeout": 60}
    short |= {"warm_start": None, "rig": None, "replay": 0, "wrappers": []}  # type: ignore[dict-item]
    learner = plan.settings.learner.model_copy(update={"critic_warmup": 0})
    settings = plan.settings.model_copy(update=short | {"run_dir": folder, "learner": learner, "eval_tasks": None})
    noise = Verifier("score", "echo $RANDOM", {})
    tasks = [
        replace(t, verifier=replace(noise, place=t.place), rubric=None, solution=None, turns=(), wrappers="")
        for t in plan.tasks[:4]
    ]
    return replace(plan, settings=settings, tasks=tasks, eval_tasks=[], warm_tasks=[], skipped=[], purpose="train")


async def server_problems(plan: Plan, sandbox: Sandbox, tasks: Sequence[Task]) -> list[str]:
    """Most harnesses go on without an MCP server that does not start. So greet the campaign's, and those of `tasks`."""
    slots, first = local_slots(sandbox.settings), plan.all_tasks()[0]

    async def greet(name: str, server: Program, task: Task, place: str = "") -> str:
        command = f"coproc {{ {server_path(name)}; }}; exec 3<&$COPROC; cat >&${{COPROC[1]}}; grep -m1 serverInfo <&3"
        greeter = Harness("", "", Program(command), "all", image=plan.harnesses[0].image)
        job = harness_job(greeter, task_job(task, 60, sandbox), Briefing(GREETING, "", 0, 0, {}), {name: server})
        try:
            async with slots:
                finished = await sandbox.run(replace(job, keep_workspace=False))
            cause = "" if finished.exit_code == 0 else finished.stderr.strip()[-400:] or "it gave no answer"
        except SandboxFault as fault:
            cause = str(fault)
        return cause and f"{place}the MCP server {name} does not start: {cause}"

    greetings = [greet(*named, first) for named in plan.servers.items()]
    greetings += [greet(*named, task, f"task {task.id}: ") for task in tasks for named in task.servers.items()]
    return list(filter(None, await asyncio.gather(*greetings)))


async def _try_judge(setup: Setup, say: Say) -> list[str]:
    if not (judge := setup.judge()):
        return []
    try:
        await judge.answers([Message("assistant", "Hello!")], ["Does the agent greet? Answer Yes or No."])
    except ModelFault as fault:
        say(f"problem: The judge failed: {fault}")
        return [str(fault)]
    say("ok: the judge")
    return []


async def _try_harnesses(plan: Plan, setup: Setup, sandbox: Sandbox, say: Say) -> int:
    settings, engine, judge, problems = plan.settings, None, setup.judge(), 0
    if not settings.engine.url:
        from proxy.embedded.engine import EmbeddedEngine

        engine = EmbeddedEngine.load(setup.model, settings.engine.cache_tokens)
        say(f"ok: the model, on {engine.sampler.policy.device}, with a context of {setup.model.context_length}")
    task, longest = (plan.tasks + plan.eval_tasks)[0], settings.max_new_tokens
    async with setup.recorder(setup.responder(engine)) as proxy, local_pools(settings, "check") as pools:
        for harness in plan.harnesses:
            (assignment,) = plan.group("eval", 0, 0, task, harness, 1)
            rollout = await roll_out(
                assignment, replace(setup.supplies(pools), sandbox=sandbox), proxy, setup.sampling, judge
            )
            line = f"harness {harness.name} on {task.id}: {rollout.outcome}, {plural(len(rollout.calls), 'call')}"
            if rollout.calls and rollout.outcome in ("completed", "timeout"):
                say(f"ok: {line}, reward {rollout.reward}")
            elif rollout.outcome == "crashed" and [len(call.output_ids) for call in rollout.calls[-1:]] == [longest]:
                say(f"note: {line}, after a reply was cut at max_new_tokens. Such a rollout is graded, and trains")
                say(f"note: see that the cut was the cause: {rollout.detail}\n{rollout.harness_output[-1000:]}".strip())
            else:
                problems += 1
                cause = rollout.detail or "it never called the model"
                say(f"problem: {line}: {cause}\n{rollout.harness_output[-1000:]}".strip())
    return problems
