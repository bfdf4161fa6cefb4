"""The three stages of a rollout: run the harness, score its work, assemble the record."""

import time
from functools import partial

from campaign.plan import Assignment
from grading.verifier import Score, grade
from proxy.recorder import Recording
from sandboxes.bubblewrap import Bubblewrap
from sandboxes.harness import outcome_of
from sandboxes.job import SandboxFault
from trees.filters import FAULT, drop_all, filter_calls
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


async def run_episode(assignment: Assignment, sandbox: Bubblewrap, proxy: Recording) -> tuple[Episode, bytes]:
    """Also returns the workspace."""
    task, harness, started = assignment.task, assignment.harness, time.monotonic()
    access = await proxy.open(f"{assignment.seed} {assignment.id}")
    waited = partial(proxy.waited, access.key)
    outcome: Outcome
    try:
        finished = await sandbox.run(
            harness.job(task.prompt, task.files, assignment.timeout, access.key, access.port, waited)
        )
        outcome, output, workspace = outcome_of(finished), finished.output[-KEPT_OUTPUT:], finished.workspace
        detail = "" if outcome == "completed" else f"the harness {finished.ending}"
    except SandboxFault as fault:
        outcome, detail, output, workspace = "fault", str(fault), "", b""
    finally:
        capture = await proxy.close(access.key)
    if capture.fault:
        outcome, detail = "fault", capture.fault
    return Episode(
        outcome, detail, output, filter_calls(capture.calls, harness.train), time.monotonic() - started
    ), workspace


async def score_episode(assignment: Assignment, episode: Episode, workspace: bytes, sandbox: Bubblewrap) -> Score:
    if episode.outcome == "fault":
        return Score(None, "")
    last = max((i for i, call in enumerate(episode.calls) if not call.dropped), default=None)
    transcript = [] if last is None else messages_of(episode.calls, last)
    return await grade(sandbox, assignment.task.verifier, workspace, transcript, assignment.task.files)


def assemble(assignment: Assignment, episode: Episode, score: Score) -> Rollout:
    outcome, detail, calls = episode.outcome, episode.detail, episode.calls
    if score.reward is None:
        calls = drop_all(calls, FAULT)
        if outcome != "fault":
            outcome, detail = "fault", f"the scorer failed: {' '.join(score.output.strip().splitlines()[-2:])[-300:]}"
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
    )
