"""The three stages of a rollout: run the harness, score its work, assemble the record."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from campaign.plan import Assignment
from campaign.tasks.task import Task
from grading.judge import Judge, read_files
from grading.verifier import Score, grade
from proxy.recorder import Recording
from proxy.responder import Sampling
from sandboxes.harness import harness_job, outcome_of, server_path, traits_of
from sandboxes.job import Job, SandboxFault
from sandboxes.presets.preset import Briefing
from sandboxes.sandbox import Sandbox
from trees.filters import FAULT, drop_all, filter_calls
from trees.messages import Message
from trees.records import Call, Outcome, Rollout, messages_of
from trees.wire import record

KEPT_OUTPUT = 8000  # characters, from the end


@record
class Episode:
    outcome: Outcome
    detail: str
    output: str
    calls: tuple[Call, ...]
    seconds: float
    engine_seconds: float


def task_job(task: Task, timeout: float, sandbox: Sandbox) -> Job:
    """What a task and the campaign give to whoever works on it: a harness, or the task's own solution."""
    hosts = tuple(sandbox.settings.allow_hosts) or None
    env = task.env | sandbox.variables
    return Job("", timeout, task.place, env=env, files=task.files, keep_workspace=True, hosts=hosts)


async def run_episode(
    assignment: Assignment, sandbox: Sandbox, proxy: Recording, sampling: Sampling
) -> tuple[Episode, bytes]:
    """Also returns the workspace."""
    task, harness, started = assignment.task, assignment.harness, time.monotonic()
    access = await proxy.open(f"{assignment.seed} {assignment.id}", traits_of(harness).side_signs, assignment.group)
    servers = assignment.servers | task.servers
    paths = {name: server_path(name) for name in servers}
    briefing = Briefing(task.prompt, access.key, sampling.context_length, sampling.max_new_tokens, paths)
    base = task_job(task, assignment.timeout, sandbox)
    base = replace(base, proxy_port=access.port, extra_time=partial(proxy.waited, access.key))
    outcome: Outcome
    try:
        finished = await sandbox.run(harness_job(harness, base, briefing, servers))
        outcome, output, workspace = outcome_of(finished), finished.output[-KEPT_OUTPUT:], finished.workspace
        detail = "" if outcome == "completed" else f"the harness {finished.ending}"
        if outcome == "crashed" and (said := finished.stderr.strip()):
            detail += f": {said.splitlines()[-1][:200]}"
    except SandboxFault as fault:
        outcome, detail, output, workspace = "fault", str(fault), "", b""
    finally:
        capture = await proxy.close(access.key)
    if capture.fault:
        outcome, detail = "fault", capture.fault
    elif capture.interrupted and outcome == "crashed":
        outcome, detail = "fault", f"{detail}, after the proxy was restarted"
    calls = filter_calls(capture.calls, harness.train)
    return Episode(outcome, detail, output, calls, time.monotonic() - started, capture.seconds), workspace


async def score_episode(task: Task, episode: Episode, workspace: bytes, sandbox: Sandbox, judge: Judge | None) -> Score:
    """The workspace is used up."""
    try:
        if episode.outcome == "fault":
            return Score(None, "")
        transcript = transcript_of(episode.calls)
        score = (
            await grade(sandbox, task.verifier, workspace, transcript, task.files) if task.verifier else Score(0, "")
        )
        if not task.rubric or score.reward is None or score.broke_scorer:
            return score
        assert judge, "a campaign with a rubric and no judge is refused"
        files = await read_files(sandbox, task.place, workspace, task.rubric.files)
        judged, share = await judge.score(task.rubric, task.prompt, transcript, files), task.rubric.weight
        reward = None if judged.reward is None else (1 - share) * score.reward + share * judged.reward
        return Score(reward, f"{score.output}\n{judged.output}".strip())
    except SandboxFault as fault:
        return Score(None, str(fault))
    finally:
        await sandbox.discard(task.place, workspace)


def transcript_of(calls: Sequence[Call]) -> list[Message]:
    """The calls that train, as one conversation after another: compaction starts a new one."""
    kept = [i for i, call in enumerate(calls) if not call.dropped]
    continued = {calls[i].parent for i in kept}
    return [message for i in kept if i not in continued for message in messages_of(calls, i)]


def assemble(assignment: Assignment, episode: Episode, score: Score) -> Rollout:
    outcome, detail, calls = episode.outcome, episode.detail, episode.calls
    if score.reward is None:
        calls = drop_all(calls, FAULT)
        if outcome != "fault":
            lines = [line for line in score.output.splitlines() if line.strip()]
            outcome, detail = "fault", f"the scorer failed: {' '.join(lines[-2:])[-400:]}"
    return Rollout(
        assignment.id,
        assignment.task.id,
        assignment.harness.name,
        assignment.group,
        assignment.split,
        assignment.step,
        outcome,
        score.reward,
        calls,
        score.broke_scorer,
        detail,
        episode.output,
        score.output[-KEPT_OUTPUT:],
        episode.seconds,
        episode.engine_seconds,
        score.seconds,
    )


async def roll_out(
    assignment: Assignment, sandbox: Sandbox, proxy: Recording, sampling: Sampling, judge: Judge | None = None
) -> Rollout:
    """All three stages in this process."""
    episode, workspace = await run_episode(assignment, sandbox, proxy, sampling)
    return assemble(assignment, episode, await score_episode(assignment.task, episode, workspace, sandbox, judge))
