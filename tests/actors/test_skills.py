"""A hosted model is scored without a bank and with it, which takes two private Rays in one process."""

import asyncio
import json
import subprocess
import sys

from tests.folders import write
from tests.jobs import ARBORL, isolated


async def with_a_hosted_model(command):
    """Runs inside the job's own network. The model solves a task only if a note tells it how."""
    from tests.endpoints import fake_endpoint

    def answer(request):
        return "```bash\ntouch a\n```" if "Use touch." in request["messages"][-1]["content"] else "Done."

    async with fake_endpoint(answer) as server:
        return await (await asyncio.create_subprocess_exec(*command, f"engine.url={server.url}")).wait()


def test_held_out_tasks_are_scored_without_and_with_the_notes(tmp_path):
    tasks = [{"id": word, "prompt": f"Make {word}.", "verify": "test -f a"} for word in ("file", "other")]
    bank = [
        {"id": name, "notes": [{"title": word, "content": "Use touch."}]}
        for name, word in [("t", "file"), ("other", "other")]
    ]
    files = {name: "\n".join(map(json.dumps, lines)) for name, lines in [("t.jsonl", tasks), ("b.jsonl", bank)]}
    write(tmp_path, files | {"c.yaml": "model: big\nharnesses: [shell]\neval_tasks: t.jsonl\nskills: b.jsonl"})
    command = isolated(sys.executable, "-m", __name__, *ARBORL, "skills", "compare", tmp_path / "c.yaml")
    output = subprocess.check_output(command, text=True)
    assert "with no notes, held-out after 0 updates: reward 0.000" in output
    assert "with 1 note, held-out after 0 updates: reward 0.500" in output
    assert (
        "by +0.500 (-0.480 to +1.480): of 2 tasks, 1 better and 0 worse" in output
        and "held-out tasks: 1 note" in output
    )


if __name__ == "__main__":
    sys.exit(asyncio.run(with_a_hosted_model(sys.argv[1:])))
