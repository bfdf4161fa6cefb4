"""`arborl show`: a rollout's tree and transcript."""

from collections.abc import Iterator
from textwrap import indent

from campaign.export import settled
from campaign.inputs import suggestion
from campaign.ledger import Ledger
from trees.errors import BadInput
from trees.messages import Message
from trees.records import Call, Rollout


def show(ledger: Ledger, rollout_id: str | None) -> str:
    """With no id, the latest rollout."""
    ledger.run()
    if not (ids := ledger.rollout_ids()):
        raise BadInput(f"{ledger.folder}: the run has no rollouts yet")
    if rollout_id is not None and rollout_id not in ids:
        hint = suggestion(rollout_id, ids[-2000:]) or f". One is {ids[-1]}"
        raise BadInput(f"{ledger.folder}: no rollout is named {rollout_id}{hint}")
    rollout, step = next(settled(ledger, [rollout_id or ids[-1]]))
    use = f"evaluation after {step} updates" if rollout.split == "eval" else f"update {step}" if step else "no update"
    lines = [
        f"{rollout.id}: task {rollout.task}, harness {rollout.harness}, {use}",
        f"{rollout.outcome}, reward {rollout.reward}, {rollout.seconds:.1f} s. {rollout.detail}".strip(),
        "",
        *_tree(rollout),
    ]
    for index, call in enumerate(rollout.calls):
        kept = f", after {call.shared_messages} messages of call {call.base}" if call.shared_messages else ""
        lines += ["", f"== call {index}{kept}", *map(_message, [*call.new_messages, call.reply])]
    for name, output in (("harness", rollout.harness_output), ("verifier", rollout.verifier_output)):
        lines += ["", f"== the {name}'s output", output.rstrip()] if output.strip() else []
    return "\n".join(lines)


def _tree(rollout: Rollout) -> Iterator[str]:
    """A call's last child carries on in its column, so that a long conversation does not drift right."""
    children: dict[int | None, list[int]] = {}
    for index, call in enumerate(rollout.calls):
        children.setdefault(call.parent, []).append(index)
    stack = [(root, 0, "o ") for root in reversed(children.get(None, []))]
    while stack:
        index, depth, marker = stack.pop()
        yield f"{'| ' * depth}{marker}call {index}: {_figures(rollout.calls[index])}"
        for order, child in enumerate(reversed(children.get(index, []))):
            stack.append((child, depth + bool(order), "+ " if order else "* "))


def _figures(call: Call) -> str:
    versions = " and ".join(map(str, sorted(set(call.versions.tolist())))) or "none"
    text = (
        f"{call.prompt_length} tokens in ({len(call.new_tokens)} new), {len(call.output_ids)} out, version {versions}"
    )
    return f"{text}, dropped: {call.dropped}" if call.dropped else text


def _message(message: Message) -> str:
    calls = [f"-> {call.name} {call.arguments}" for call in message.tool_calls]
    parts = [message.reasoning and f"(thinking) {message.reasoning}", *map(str, message.parts()), *calls]
    return f"[{message.role}]\n" + indent("\n".join(filter(None, parts)), "  ")
