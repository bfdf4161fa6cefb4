"""What a report holds: every update's figures, and a bounded sample of whole groups."""

from itertools import groupby
from typing import Any

import numpy as np

from campaign.export import settled
from campaign.ledger import Ledger, group_of
from campaign.metrics import scalars_of
from campaign.report.tables import item_table, rig_table
from campaign.status import status
from trees.messages import Message
from trees.records import Call, Rollout

STEPS, GROUPS, SIBLINGS = 12, 3, 16  # spread over the run; of each step; of each group
MESSAGE_CHARACTERS, CALLS, TOKENS = 4000, 60, 200
BUDGET = 8_000_000  # characters of transcripts


def contents(ledger: Ledger) -> dict[str, Any]:
    now, texts = status(ledger), Texts()
    updates, evaluations = list(map(ledger.update, range(1, now["step"] + 1))), ledger.evaluations()
    rigger = rig_table(ledger.lineups(), texts.add)
    is_search = next(ledger.folder.glob("rollouts/rig-*"), None) is not None  # `arborl rig`, with rounds and no updates
    last = max((row["step"] for row in rigger["steps"]), default=0) if is_search else now["step"]
    steps = sorted(set(np.linspace(1, last + 1, STEPS).astype(int).tolist()), reverse=True)
    places: list[Any] = [("rig" if is_search else "train", step) for step in steps]
    places[1:1] = [("eval", step) for step in sorted({max(evaluations, default=0), 0}, reverse=True)]
    listed = [[list(ids) for _, ids in groupby(ledger.rollout_ids(*place), group_of)] for place in places]
    groups = []
    # The first group of every step comes before the second of any, in case the budget runs out.
    for ids in (own[number] for number in range(GROUPS) for own in listed if number < len(own)):
        if texts.size < BUDGET:
            groups.append([_rollout(rollout, texts) for rollout, _ in settled(ledger, ids[:SIBLINGS])])
    return {
        "name": ledger.folder.resolve().name,
        "settings": {key: ledger.run().settings[key] for key in ("model", "algorithm", "max_staleness")},
        "status": now,
        "updates": [scalars_of(update) | {"step": update.step} for update in updates],
        "evaluations": [scalars_of(result) | {"step": step} for step, result in evaluations.items()],
        "items": item_table(updates or list(evaluations.values())),
        "rigger": rigger,
        "is_search": is_search,
        "groups": sorted(groups, key=lambda group: (-group[0]["step"], group[0]["split"] == "train")),
        "texts": list(texts.numbers),
    }


class Texts:
    """Each distinct text once: a harness's preamble is in every rollout."""

    def __init__(self) -> None:
        self.numbers, self.size = dict[str, int](), 0

    def add(self, text: str) -> int:
        if len(text) > MESSAGE_CHARACTERS:
            half = MESSAGE_CHARACTERS // 2
            text = f"{text[:half]}\n[{len(text) - 2 * half} characters left out]\n{text[-half:]}"
        self.size += 50 + len(text) * (text not in self.numbers)
        return self.numbers.setdefault(text, len(self.numbers))


def _rollout(rollout: Rollout, texts: Texts) -> dict[str, Any]:
    names = ("id", "task", "harness", "group", "split", "step", "outcome", "reward", "completion", "detail", "seconds")
    return {name: getattr(rollout, name) for name in names} | {
        "calls": [_call(call, texts) for call in rollout.calls[:CALLS]],
        "more_calls": max(0, len(rollout.calls) - CALLS),
        "variant": texts.add(rollout.variant),
        "verifier": texts.add(rollout.verifier_output),
        "output": texts.add(rollout.harness_output),
    }


def _call(call: Call, texts: Texts) -> dict[str, Any]:
    logprobs = call.logprobs[:TOKENS].astype(float).round(2).tolist()
    texts.size += 6 * len(logprobs)
    return {
        "parent": call.parent,
        "dropped": call.dropped,
        "withheld": call.withheld,
        "tokens": [call.shared_tokens, len(call.new_tokens), len(call.output_ids)],
        "versions": sorted(set(call.versions.tolist())),
        "logprobs": logprobs,
        "messages": [[message.role, texts.add(_text(message))] for message in call.new_messages[-CALLS:]],
        "reply": texts.add(_text(call.reply)),
    }


def _text(message: Message) -> str:
    calls = (f"→ {call.name} {call.arguments}" for call in message.tool_calls)
    parts = [message.reasoning and f"(thinking) {message.reasoning}", *map(str, message.parts()), *calls]
    return "\n".join(filter(None, parts))
