"""Score a finished workspace in a sandbox, and tell a broken scorer from a low score."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import field
from functools import cache
from pathlib import Path
from typing import Literal

from sandboxes.job import PYTHON, SUPPORT, Finished, Job, Place, SandboxFault, WorkspaceGone
from sandboxes.sandbox import Sandbox
from sandboxes.settings import SandboxSettings
from trees.messages import Message
from trees.records import Mark, Step
from trees.wire import record

DEFAULT_TIMEOUT = 120.0


@record
class Verifier:
    kind: Literal["verify", "score", "reward"]  # by exit status, by last line, or by a Python function
    command: str  # for `reward`, the function's name
    files: dict[str, bytes]  # they arrive once the agent has gone, and replace whatever is in their place
    module: bytes = b""  # for `reward`: the function's file, and the task as JSON
    task: str = ""
    place: Place = field(default_factory=Place)
    clear: tuple[str, ...] = ()  # folders in which nothing of the agent's may remain
    env: dict[str, str] = field(default_factory=dict)
    timeout: float | None = None

    def time_limit(self, settings: SandboxSettings) -> float:
        """Of one attempt."""
        return settings.verify_timeout or self.timeout or DEFAULT_TIMEOUT


@record
class Score:
    reward: float | None  # None if the scorer failed
    output: str
    broke_scorer: bool = False
    seconds: float = 0.0
    completion: float | None = None  # these three are as in a `Rollout`
    marks: tuple[Mark, ...] = ()
    steps: tuple[Step, ...] = ()


@cache
def inside(name: str) -> bytes:
    return (Path(__file__).parent / "inside" / name).read_bytes()


async def grade(
    sandbox: Sandbox,
    verifier: Verifier,
    workspace: bytes,
    transcript: Sequence[Message],
    untouched: Mapping[str, bytes],
) -> Score:
    """A scorer that fails twice on the agent's work, yet works on the `untouched` files, was broken by the agent."""
    for _ in range(2):
        score = await score_once(sandbox, verifier, transcript, workspace=workspace)
        if score.reward is not None:
            return score
    control = await score_untouched(sandbox, verifier, untouched)
    return score if control.reward is None else Score(min(0.0, control.reward), score.output, broke_scorer=True)


async def score_untouched(sandbox: Sandbox, verifier: Verifier, files: Mapping[str, bytes]) -> Score:
    """The score of an agent that does nothing and says nothing."""
    return await score_once(sandbox, verifier, [Message("user"), Message("assistant")], files=files)


async def score_once(
    sandbox: Sandbox,
    verifier: Verifier,
    transcript: Sequence[Message],
    workspace: bytes = b"",
    files: Mapping[str, bytes] | None = None,
) -> Score:
    command, stdin, support, env = verifier.command, "", {}, {}
    if not verifier.place.whole:  # an image's own Python is left as its tests expect it
        support, env = {"sitecustomize.py": inside("sitecustomize.py")}, {"PYTHONPATH": SUPPORT}
    if verifier.kind == "reward":
        command = f"exec {PYTHON} -I {SUPPORT}/call_reward.py {SUPPORT}/user/reward.py {verifier.command}"
        reply = transcript[-1].content if transcript else ""
        stdin = json.dumps(
            [json.loads(verifier.task), reply, [one.as_openai() | {"content": one.content} for one in transcript]]
        )
        support |= {"call_reward.py": inside("call_reward.py"), "user/reward.py": verifier.module}
    hosts = tuple(sandbox.settings.verifier_allow_hosts)
    job = Job(
        command,
        verifier.time_limit(sandbox.settings),
        verifier.place,
        stdin=stdin.encode(),
        env=env | verifier.env,
        workspace=workspace,
        disarm=True,
        clear=verifier.clear,
        files={**(files or {}), **verifier.files} | {f"{SUPPORT}/{name}": text for name, text in support.items()},
        hosts=hosts if hosts or verifier.place.whole else None,
    )
    try:
        return _score(verifier, await sandbox.run(job))
    except WorkspaceGone:
        raise
    except SandboxFault as fault:
        return Score(None, str(fault))


def _score(verifier: Verifier, finished: Finished) -> Score:
    if finished.limit:
        return Score(None, f"{finished.output}\nThe verifier {finished.ending}.".lstrip())
    reward = float(finished.exit_code == 0) if verifier.kind == "verify" else _last_number(finished.stdout)
    if finished.refused_hosts and not reward:  # many install their test tools, and write 0 when that fails
        hosts = ", ".join(finished.refused_hosts)
        advice = "Grant it in sandbox.verifier_allow_hosts, or put its tools in the image"
        return Score(None, f"{finished.output}\nThe verifier could not reach {hosts}. {advice}.")
    return Score(reward, finished.output + ("\nThe scorer gave no finite number." if reward is None else ""))


def _last_number(text: str) -> float | None:
    try:
        number = float(text.rstrip().rpartition("\n")[2])
    except ValueError:
        return None
    return number if math.isfinite(number) else None
