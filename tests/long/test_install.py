"""The demo from an installed package, far from the checkout. This installs the last commit."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.report import MODEL
from campaign.models import fetch_model
from tests.jobs import arborl, exported

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_when_installed(source, tmp_path):
    requirement = f"git+file://{ROOT}"
    if source == "wheel":
        subprocess.run(["git", "clone", "-q", ROOT, tmp_path / "clone"], check=True)
        subprocess.run([sys.executable, "-m", "build", "--wheel", "-o", tmp_path, tmp_path / "clone"], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    subprocess.run([ROOT / "scripts/install", tmp_path / "venv", requirement], check=True)
    fetch_model(MODEL)
    (work := tmp_path / "work").mkdir()
    (work / "trees.py").write_text("raise SystemExit('shadowed')")
    output = arborl(work, "train", "steps=1", "eval_tasks=", program=[tmp_path / "venv/bin/arborl"])
    assert "The model is in runs/demo/checkpoints/step-000001" in output
    assert {rollout["reward"] for rollout in exported(work, "runs/demo")} == {0, 1}
