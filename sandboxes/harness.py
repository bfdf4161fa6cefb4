"""A harness, and the job that runs it on a task."""

from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

from sandboxes.job import PROXY_PORT, PYTHON, SUPPORT, Finished, Job
from trees.filters import Train
from trees.records import Outcome
from trees.wire import record


@record
class Harness:
    name: str
    command: str
    files: dict[str, bytes]  # in the workspace while it runs, and left out of what is graded
    support: dict[str, bytes]
    train: Train

    def job(
        self,
        prompt: str,
        files: Mapping[str, bytes],
        timeout: float,
        key: str,
        proxy_port: int,
        extra_time: Callable[[], Awaitable[float]],
    ) -> Job:
        url = f"http://127.0.0.1:{PROXY_PORT}"
        env = {
            "OPENAI_BASE_URL": f"{url}/v1",
            "OPENAI_API_KEY": key,
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_API_KEY": key,
        }
        return Job(
            self.command,
            timeout,
            stdin=prompt.encode(),
            env=env,
            files={**files, **self.files},
            support=self.support,
            keep_workspace=True,
            leave_out=tuple(self.files),
            proxy_port=proxy_port,
            extra_time=extra_time,
        )


def shell(max_turns: int = 30) -> Harness:
    program = (Path(__file__).parent / "inside" / "shell_agent.py").read_bytes()
    command = f"exec {PYTHON} -I -S {SUPPORT}/shell_agent.py {max_turns}"
    return Harness("shell", command, {}, {"shell_agent.py": program}, "main")


def outcome_of(finished: Finished) -> Outcome:
    if finished.limit == "time":
        return "timeout"
    return "completed" if finished.exit_code == 0 else "crashed"
