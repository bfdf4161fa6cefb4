"""What the benchmarks share: their options, the model, and one line for each case."""

import argparse
import json
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def options(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--json", action="store_true", help="print one JSON object for each case")
    return parser


def report(as_json: bool, case: str, baseline: str, theirs: float, ours: float, **details: Any) -> None:
    """`theirs` and `ours` are the seconds that the same work took."""
    if as_json:
        times = {"baseline_seconds": round(theirs, 3), "seconds": round(ours, 3)}
        line = json.dumps({"case": case, "baseline": baseline, "speedup": round(theirs / ours, 2)} | times | details)
    else:
        line = f"{case}: {ours:.2f} s against {theirs:.2f} s for {baseline}, {theirs / ours:.1f}x"
        line += "".join(f"\n  {name}: {value}" for name, value in details.items())
    print(line, flush=True)
