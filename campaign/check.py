"""`arborl check`: try the tasks, the model and each harness, with no Ray and nothing written."""

import asyncio
import os
import random
from collections.abc import Callable, Sequence

from campaign.models import fetch_model
from campaign.plan import Assignment, Plan
from campaign.rollouts import assemble, run_episode, score_episode
from campaign.tasks import Task
from grading.verifier import score_once, score_untouched
from proxy.recorder import Recorder
from sandboxes.bubblewrap import Bubblewrap
from sandboxes.job import Job
from trees.messages import Message

Say = Callable[[str], None]


async def check(plan: Plan, sample: int | None, say: Say) -> int:
    """Returns the number of problems found."""
    sandbox, tasks = Bubblewrap(plan.settings.sandbox), plan.tasks + plan.eval_tasks
    say(f"ok: the campaign file, {len(plan.tasks)} tasks and {len(plan.eval_tasks)} held out")
    await sandbox.require()
    say("ok: the sandbox")
    tried = random.Random(plan.settings.seed).sample(tasks, sample) if sample and sample < len(tasks) else tasks
    problems = await task_problems(tried, sandbox, plan.settings.timeout)
    for problem in problems:
        say(f"problem: {problem}")
    if not problems:
        say(f"ok: {len(tried)} verifiers, and {sum(bool(task.solution) for task in tried)} solutions")
    return len(problems) + await _try_harnesses(plan, tasks[0], sandbox, say)


async def task_problems(tasks: Sequence[Task], sandbox: Bubblewrap, timeout: float) -> list[str]:
    slots = asyncio.Semaphore(min(sandbox.settings.slots, 2 * (os.cpu_count() or 1)))

    async def one(task: Task) -> str | None:
        async with slots:
            problem = await _task_problem(task, sandbox, timeout)
        return problem and f"task {task.id}: {problem.strip()}"

    return list(filter(None, await asyncio.gather(*map(one, tasks))))


async def _task_problem(task: Task, sandbox: Bubblewrap, timeout: float) -> str | None:
    idle = await score_untouched(sandbox, task.verifier, task.files)
    if idle.reward is None:
        return f"its scorer fails, and gives no low score, when the agent does nothing: {idle.output[-400:]}"
    if task.verifier.kind == "verify" and idle.reward:
        return "it is solved already: an agent that does nothing scores 1"
    if not task.solution:
        return None
    finished = await sandbox.run(Job(task.solution, timeout, files=task.files, keep_workspace=True))
    transcript = [Message("user", task.prompt), Message("assistant", finished.stdout.strip())]
    solved = await score_once(sandbox, task.verifier, transcript, finished.workspace)
    if solved.reward is None or solved.reward <= idle.reward:
        output = (finished.output + solved.output)[-400:]
        return f"its solution scores {solved.reward}, and doing nothing {idle.reward}. {output}"
    return None


async def _try_harnesses(plan: Plan, task: Task, sandbox: Bubblewrap, say: Say) -> int:
    from proxy.embedded.engine import EmbeddedEngine
    from proxy.rendering.load import load_renderer

    settings, problems = plan.settings, 0
    model = fetch_model(plan.model, None, settings.context_length, settings.dtype)
    renderer, engine = load_renderer(model), EmbeddedEngine.load(model, settings.engine.cache_tokens)
    say(f"ok: the model, on {engine.sampler.policy.device}, with a context of {model.context_length}")
    async with Recorder(renderer, engine, plan.sampling(model)) as proxy:
        for harness in plan.harnesses:
            assignment = Assignment("check", "check", "eval", 0, task, harness, settings.timeout, settings.seed)
            episode, workspace = await run_episode(assignment, sandbox, proxy)
            rollout = assemble(assignment, episode, await score_episode(assignment, episode, workspace, sandbox))
            line = f"harness {harness.name} on {task.id}: {rollout.outcome}, {len(rollout.calls)} calls"
            if rollout.calls and rollout.outcome in ("completed", "timeout"):
                say(f"ok: {line}, reward {rollout.reward}")
            else:
                problems += 1
                cause = rollout.detail or "it never called the model"
                say(f"problem: {line}: {cause}\n{rollout.harness_output[-1000:]}".strip())
    return problems
