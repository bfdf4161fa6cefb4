"""A Harbor task's tests, as a reward function. They leave the reward in a file."""

import json
import subprocess
import sys
from pathlib import Path

LOGS = Path("/logs/verifier")


def reward(*_: object) -> float:
    script = Path("/tests/test.sh")
    subprocess.run([script] if script.read_bytes().startswith(b"#!") else ["bash", script], check=False)
    if (LOGS / "reward.json").is_file():
        rewards = json.loads((LOGS / "reward.json").read_bytes())
        return rewards["reward"] if "reward" in rewards else sum(rewards.values()) / len(rewards)
    if not (LOGS / "reward.txt").is_file():
        sys.exit(f"The tests wrote neither reward.json nor reward.txt in {LOGS}.")
    return float((LOGS / "reward.txt").read_bytes())
