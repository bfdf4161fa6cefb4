"""Start a run in its folder, or make sure that the one there is the same campaign."""

from pathlib import Path

from campaign.ledger import Ledger, Run
from campaign.models import DEFAULT_CONTEXT, fetch_model
from campaign.plan import Plan
from campaign.summaries import Summary
from trees.errors import BadInput
from trees.model_folder import ModelFolder
from trees.records import Rollout


def open_run(plan: Plan, ledger: Ledger) -> ModelFolder:
    """Returns the starting model, downloaded if need be."""
    settings = plan.settings
    begun = ledger.step() or ledger.evaluations() or any(map(_binds, map(ledger.rollout, ledger.rollout_ids())))
    earlier = ledger.run() if begun else None
    if earlier:
        _check_same(plan, earlier, ledger)
    elif ledger.checkpoints.steps():
        raise BadInput(f"run_dir: {ledger.folder} holds checkpoints of another run. Choose another run_dir")
    model = model_of(plan, earlier.revision if earlier else None)
    if plan.trains or not earlier:
        run = Run(
            identity=plan.identity(),
            evaluation_digest=earlier.evaluation_digest if earlier else plan.evaluation_digest(),
            revision=model.path.name if isinstance(plan.model, str) else None,
            settings=settings.model_dump(mode="json") | ({} if plan.trains else {"steps": 0}),
        )
        if not earlier and ledger.exists() and ledger.warm.checkpoints.steps():
            _check_warm(run, ledger)
        ledger.write_run(run)
    return model


def model_of(plan: Plan, revision: str | None = None) -> ModelFolder:
    settings = plan.settings
    if settings.engine.url:  # a hosted model has only a name
        return ModelFolder(Path(), settings.context_length or DEFAULT_CONTEXT, name=settings.model)
    return fetch_model(plan.model, revision, settings.context_length, settings.dtype, settings.image_pixels)


def _binds(rollout: Rollout) -> bool:
    """A start that graded nothing binds nobody. Nor does an evaluation whose harness has yet to be mended."""
    return rollout.reward is not None and (rollout.split != "eval" or Summary.of(rollout).stands)


def _check_warm(run: Run, ledger: Ledger) -> None:
    """A warm start is made once, so it binds a run that has not begun to the model and the held-out tasks."""
    earlier = ledger.run()
    changed = [key for key in ("model", "eval_tasks") if earlier.identity.get(key) != run.identity[key]]
    if changed or earlier.revision != run.revision:
        raise BadInput(
            f"{ledger.warm.folder} holds a warm start from before a change of {(changed or ['model'])[0]}. "
            "Delete that folder, or choose another run_dir"
        )


def _check_same(plan: Plan, earlier: Run, ledger: Ledger) -> None:
    advice = (
        "Put that back to resume it, or choose another run_dir. A resume may change steps, learning_rate, eval_every, "
        "limits, the judge, and the sections sandbox, engine and learner, but for learner.lora_rank"
    )
    if not plan.trains:
        advice = "Give this evaluation a folder of its own, such as run_dir=runs/scores"
    for key, value in plan.identity().items():
        if (was := earlier.identity.get(key)) != value and (value or key in earlier.identity):
            change = f"other {key}" if key in ("tasks", "eval_tasks") else f"{key} {was}, and not {value}"
            raise BadInput(f"{ledger.folder} holds a run with {change}. {advice}")
    if not plan.trains and earlier.evaluation_digest != plan.evaluation_digest():
        raise BadInput(f"{ledger.folder} holds scores for other tasks, harnesses or limits. Choose another run_dir")
