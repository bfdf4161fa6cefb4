"""The real command on Ray, killed in the middle."""

import asyncio
import json
import re
import subprocess
import sys
from pathlib import Path

import psutil

from actors.grounding import run_benchmark
from campaign.grounding.settings import read_settings
from tests.endpoints import fake_endpoint
from tests.jobs import ARBORL, isolated, named, until_gone
from tests.screens import write_screenspot

COUNT = 18


async def kill_a_shard_and_then_the_run():
    """Runs inside the job's own network. Prints what was asked, and what had been saved at each kill."""
    asked, saved, jobs = [], [], []

    def answer(request):
        if request["model"] == "other":
            return "No idea."
        asked.append(n := int(re.search(r"button (\d+)", request["messages"][0]["content"][1]["text"])[1]))
        if len(asked) in (5, 12):
            job = psutil.Process(jobs[-1].pid)
            shards = named(job, "ray::GroundingShard")
            victims = shards[:1] if len(asked) == 5 else [job, *shards]
            [victim.kill() for victim in victims]
            until_gone(victims)
            replies = [json.loads(path.read_text()) for path in Path("run/replies").glob("[!.]*")]
            saved.append((len(asked), [x // 20 for x, _ in replies]))
        return f"[{15 + 20 * n}, {15 if n % 3 else 99}]"

    async with fake_endpoint(answer) as server:
        settings = ["model=m", f"url={server.url}", "coordinates=pixels", "shards=2", "concurrency=2", "run_dir=run"]
        command = [*ARBORL, "ground", "screenspot-v2", ".", *settings]
        jobs.append(await asyncio.create_subprocess_exec(*command))
        ends = [await jobs[0].wait()]
        for limit in (["limit=1", "model=other"], []):  # twice in one process, as an assistant calls it
            table = await asyncio.to_thread(run_benchmark, read_settings("screenspot-v2", ".", settings + limit))
        ends.append((len(asked), table))
        again = await asyncio.create_subprocess_exec(*command, stdout=subprocess.PIPE)
        printed = (await again.communicate())[0].decode().strip()
        ends.append((len(asked), printed))
    print(json.dumps([asked, saved, ends]))


def test_a_killed_run_asks_for_no_saved_reply_again(tmp_path):
    write_screenspot(tmp_path, COUNT)
    script = f"import asyncio, sys; sys.path.insert(0, {str(Path(ARBORL[1]).parent)!r}); import tests.actors.test_grounding as t; asyncio.run(t.kill_a_shard_and_then_the_run())"
    done = subprocess.run(isolated(sys.executable, "-c", script), cwd=tmp_path, capture_output=True, timeout=300)
    assert done.returncode == 0 and b"Traceback" not in done.stderr, done.stderr.decode()
    asked, saved, (killed, resumed, again) = json.loads(done.stdout)

    assert killed == -9 and re.search(r"overall +12 +18 +66.67", resumed[1])
    assert again == resumed
    assert len(saved[0][1]) >= 3 and len(saved[1][1]) >= 9
    for moment, finished in saved:
        assert not set(finished) & set(asked[moment:])
    assert set(asked) == set(range(COUNT)) and len(asked) <= COUNT + 3  # one was in flight in each shard
