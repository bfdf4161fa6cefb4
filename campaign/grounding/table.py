"""Accuracy overall and by slice, beside published figures."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import product

from campaign.grounding.benchmarks import BENCHMARKS
from campaign.grounding.coordinates import plain_name
from campaign.grounding.items import Item
from campaign.grounding.judges import Verdict

SOURCE = "github.com/ZJU-REAL/ClawGUI, clawgui-eval/README.md"
# For each benchmark, in the order of BENCHMARKS: what the model's authors report / what ClawGUI measured.
PUBLISHED = {
    "Qwen2.5-VL-3B": "-/15.62 -/64.86 -/6.73 -/52.81 -/26.08",
    "Qwen2.5-VL-7B": "-/27.45 -/87.66 -/14.40 -/70.26 -/35.49 -/64.47",
    "Qwen3-VL-2B": "48.50/43.90 -/88.92 -/15.06 -/73.12 -/54.12 -/59.12",
    "Qwen3-VL-4B": "59.50/59.39 -/93.08 -/27.78 -/84.28 -/68.43",
    "Qwen3-VL-8B": "54.60/56.42 -/94.26 -/27.96 -/84.25 -/65.88",
    "UI-TARS-1.5-7B": "49.60/42.06 -/89.54 -/20.30 -/73.23 -/58.24",
    "GUI-Owl-1.5-8B": "71.10/70.08 93.70/93.55 -/36.70 82.52/82.33 65.80/64.12",
    "UI-Venus-1.5-8B": "68.40/67.68 95.90/95.83 46.50/45.88 88.10/87.79 69.70/69.98",
    "MAI-UI-8B": "65.80/64.07 95.20/94.34 40.70/40.23 88.80/88.81 60.10/63.23",
}


def table(name: str, model: str, judged: Sequence[tuple[Item, Verdict]], faults: int) -> str:
    benchmark, rows = BENCHMARKS[name], defaultdict[tuple[int, str], list[bool]](list)
    for item, verdict in judged:
        rows[-2, "overall"].append(verdict.correct)
        if benchmark.refuses and item.box_type != "refusal":
            rows[-1, "without refusals"].append(verdict.correct)
        if benchmark.acts:
            rows[-1, "the action's type alone"].append(bool(verdict.right_type))
        for order, fields in enumerate(benchmark.slices):
            for labels in product(*(_labels(item, field) for field in fields.split())):
                rows[order, f"{fields.split()[0]}: {', '.join(labels)}"].append(verdict.correct)
    cells = [("slice", "correct", "of", "%")] + [
        (label, str(sum(marks)), str(len(marks)), f"{100 * sum(marks) / len(marks):.2f}")
        for (_, label), marks in sorted(rows.items())
    ]
    unreadable = sum(not verdict.readable for _, verdict in judged)
    counts = f"{len(judged)} judged, of which {unreadable} unreadable and so wrong. {faults} left out as faults."
    return "\n\n".join(filter(None, [f"{name}, {model}\n{counts}", _columns(cells), _published(name, model)]))


def _labels(item: Item, field: str) -> set[str]:
    value = action.kind if field == "action" and (action := item.action()) else getattr(item, field, [])
    return {" ".join(str(label).lower().split()) for label in (value if isinstance(value, list) else [value])}


def _published(name: str, model: str) -> str:
    """The model's own figures, or else everyone's."""
    column = list(BENCHMARKS).index(name)
    rows = [(known, *row.split()[column].split("/")) for known, row in PUBLISHED.items() if column < len(row.split())]
    own = [row for row in rows if plain_name(row[0]) in plain_name(model)]
    note = f"Overall %, on the whole benchmark and with each model's own prompt. From {SOURCE}"
    return f"{_columns([('published', 'by its authors', 'by ClawGUI'), *(own or rows)])}\n{note}" if rows else ""


def _columns(rows: Sequence[Sequence[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return "\n".join("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows)
