"""Each part of a campaign is sound by itself. These are the ways in which they may not go together."""

from typing import TYPE_CHECKING

from campaign.file import CampaignFile
from campaign.labelling.tuner import require_optuna
from campaign.ledger import Ledger
from sandboxes.harness import traits_of

if TYPE_CHECKING:
    from campaign.plan import Plan


def check_fit(plan: "Plan", file: CampaignFile) -> None:
    _check_rewards(plan, file)
    _check_warm_start(plan, file)
    _check_harnesses(plan, file)


def _check_rewards(plan: "Plan", file: CampaignFile) -> None:
    settings, tasks = plan.settings, plan.all_tasks()
    for task in () if settings.judge else tasks:
        if task.rubric or any(item.by_model for turn in task.turns for item in turn.items):
            asks = "a rubric" if task.rubric else "a question in its checklist"
            raise file.error(("judge",), f"this is required: the task {task.id} has {asks}")
    if settings.gigpo.process_reward and not (settings.judge and settings.algorithm == "gigpo"):
        raise file.error(("gigpo", "process_reward"), "it needs a judge, and algorithm: gigpo")
    if settings.checklist.level != "rollout" and settings.algorithm != "grpo":
        raise file.error(("checklist", "level"), f"{settings.algorithm} has advantages of its own. This is for grpo")
    if settings.checklist.tune_every and plan.tasks:
        with file.blaming("checklist", "tune_every"):
            require_optuna()
        if not any(task.has_own_score and any(turn.items for turn in task.turns) for task in plan.tasks):
            cause = "no training task has both a checklist and a score of its own to tune it against"
            raise file.error(("checklist", "tune_every"), cause)
    if settings.replay and not settings.max_staleness:
        raise file.error(
            ("replay",), "a rollout is one update older when it trains again, so max_staleness must be 1 or more"
        )


def _check_warm_start(plan: "Plan", file: CampaignFile) -> None:
    if (warm_start := plan.settings.warm_start) and plan.purpose in ("train", "check"):
        with file.blaming("warm_start", "runs"):
            runs = [Ledger(folder).run() for folder in warm_start.runs]
        if not runs and not (plan.warm_tasks and any(harness.preset for harness in plan.harnesses)):
            raise file.error(("warm_start",), "it needs `runs`, or a preset and `tasks` that have a solution")


def _check_harnesses(plan: "Plan", file: CampaignFile) -> None:
    for i, harness in enumerate(plan.harnesses):
        for task in plan.all_tasks():
            if clash := task.files.keys() & harness.program.files.keys():
                raise file.error(("harnesses", i), f"its file {min(clash)} is also a file of the task {task.id}")
            if harness.image and task.place.image:
                raise file.error(("harnesses", i), f"it has an image, and so has the task {task.id}. Use requirements")
            if traits_of(harness).writes_actions and not (task.world and task.world.kind == "devices"):
                raise file.error(("harnesses", i), f"{harness.preset} needs a device, and the task {task.id} has none")
            if task.world and not traits_of(harness).takes_mcp:
                raise file.error(("harnesses", i), f"{harness.preset} cannot use the tools of {task.id}. `tools` can")
            if (task.servers or plan.servers) and not traits_of(harness).takes_mcp:
                raise file.error(
                    ("harnesses", i), f"{harness.preset} cannot use the MCP server {min(task.servers | plan.servers)}"
                )
