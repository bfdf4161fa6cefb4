"""The built-in demo: a small model learns shell chores. Its files are written out, to be read and changed."""

import json
import random
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from campaign.inputs import below
from trees.storage import is_remote, location, write_whole

RUN_DIR = "runs/demo"  # not in the file, since users copy that
CAMPAIGN = """\
model: HuggingFaceTB/SmolLM2-135M-Instruct
tasks: train.jsonl
eval_tasks: test.jsonl
eval_samples: 1
harnesses:
  - {name: shell, max_turns: 3}
steps: 8
tasks_per_step: 4
group_size: 8
learning_rate: 2.0e-5
max_new_tokens: 32
timeout: 120
max_staleness: 1
"""

# Held-out chores use names that no training chore has.
TRAIN_NAMES = "notes report data draft budget letter plan photos music recipe invoice agenda memo diary menu script"
TEST_NAMES = "summary ticket poem orders guests story thesis scores"


def write_demo(overrides: Sequence[str]) -> Path:
    """Write into the run's folder, and return the campaign file. Files already there are left as they are."""
    run_dir = dict(override.partition("=")[::2] for override in overrides).get("run_dir", RUN_DIR)
    folder = below(Path(), RUN_DIR if is_remote(location(run_dir)) else run_dir) / "inputs"
    files = {
        "campaign.yaml": CAMPAIGN,
        "train.jsonl": _lines(chores("train", TRAIN_NAMES.split()), 200),
        "test.jsonl": _lines(chores("test", TEST_NAMES.split()), 80),
    }
    for name, content in files.items():
        if not (folder / name).exists():
            write_whole(folder / name, content.encode())
    return folder / "campaign.yaml"


def chores(label: str, names: list[str]) -> Iterator[dict[str, Any]]:
    """The four kinds in turn, without end."""
    draws = random.Random(label)
    for number in range(1, 1 << 30):
        word, other = draws.sample(names, 2)
        a, b = f"{word}.txt", f"{other}.txt"
        one, two = {a: f"{word}\n"}, {a: f"{word}\n", b: f"{other}\n"}
        intact, moved = f"grep -qx {word} {a}", f"grep -qx {word} {b}"
        gone, spared = f"test ! -e {a}", f"grep -qx {other} {b}"
        for kind, prompt, files, verify, solution in (
            ("copy", f"Copy {a} to {b}.", one, f"{intact} && {moved} && test ! {a} -ef {b}", f"cp {a} {b}"),
            ("rename", f"Rename {a} to {b}.", one, f"{gone} && {moved}", f"mv {a} {b}"),
            ("delete", f"Delete {a}.", two, f"{gone} && {spared}", f"rm {a}"),
            ("folder", f"Make a directory called {other}.", one, f"test -d {other} && {intact}", f"mkdir {other}"),
        ):
            yield {
                "id": f"{label}-{kind}-{number}",
                "prompt": prompt,
                "files": files,
                "verify": verify,
                "solution": solution,
            }


def _lines(tasks: Iterator[dict[str, Any]], count: int) -> str:
    return "".join(json.dumps(task) + "\n" for task in islice(tasks, count))
