"""Score a finished workspace in a fresh sandbox, and tell a broken scorer from a low score."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

from sandboxes.bubblewrap import Bubblewrap
from sandboxes.job import PYTHON, SUPPORT, Job, SandboxFault
from trees.messages import Message
from trees.wire import record

_SUPPORT = {
    name: (Path(__file__).parent / "inside" / name).read_bytes() for name in ("sitecustomize.py", "call_reward.py")
}


@record
class Verifier:
    kind: Literal["verify", "score", "reward"]  # by exit status, by last line, or by a Python function
    command: str  # for `reward`, the function's name
    files: dict[str, bytes]  # they arrive once the agent has gone, and replace whatever is in their place
    module: bytes = b""  # for `reward`: the function's file, and the task as JSON
    task: str = ""


@record
class Score:
    reward: float | None  # None if the scorer failed
    output: str
    broke_scorer: bool = False


async def grade(
    sandbox: Bubblewrap,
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


async def score_untouched(sandbox: Bubblewrap, verifier: Verifier, files: Mapping[str, bytes]) -> Score:
    """The score of an agent that does nothing and says nothing."""
    return await score_once(sandbox, verifier, [Message("user"), Message("assistant")], files=files)


async def score_once(
    sandbox: Bubblewrap,
    verifier: Verifier,
    transcript: Sequence[Message],
    workspace: bytes = b"",
    files: Mapping[str, bytes] | None = None,
) -> Score:
    command, stdin, support = verifier.command, "", {"sitecustomize.py": _SUPPORT["sitecustomize.py"]}
    if verifier.kind == "reward":
        command = f"exec {PYTHON} -I {SUPPORT}/call_reward.py {SUPPORT}/user/reward.py {verifier.command}"
        reply = transcript[-1].content if transcript else ""
        stdin = json.dumps([json.loads(verifier.task), reply, [message.as_openai() for message in transcript]])
        support = _SUPPORT | {"user/reward.py": verifier.module}
    job = Job(
        command,
        sandbox.settings.verify_timeout,
        stdin=stdin.encode(),
        env={"PYTHONPATH": SUPPORT},
        workspace=workspace,
        files={**(files or {}), **verifier.files},
        support=support,
    )
    try:
        finished = await sandbox.run(job)
    except SandboxFault as fault:
        return Score(None, str(fault))
    if finished.limit:
        return Score(None, f"{finished.output}\nThe verifier {finished.ending}.".lstrip())
    if verifier.kind == "verify":
        return Score(float(finished.exit_code == 0), finished.output)
    reward = _last_number(finished.stdout)
    return Score(reward, finished.output + ("\nThe scorer gave no finite number." if reward is None else ""))


def _last_number(text: str) -> float | None:
    try:
        number = float(text.rstrip().rpartition("\n")[2])
    except ValueError:
        return None
    return number if math.isfinite(number) else None
