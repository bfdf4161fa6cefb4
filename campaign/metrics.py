"""A run's figures as flat numbers, and the places that they go to besides the ledger."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from campaign.settings import Campaign
from campaign.summaries import Result, Update
from trees.errors import BadInput
from trees.lineage import digest
from trees.storage import is_remote, upload

Scalars = dict[str, float]


def scalars_of(result: Result) -> Scalars:
    """Named `section/figure`, or `section/figure/kind`."""
    split = "train" if isinstance(result, Update) else "eval"
    found: dict[str, float | None] = {f"{split}/reward": result.total.reward, f"{split}/steps": result.total.steps}
    found |= {f"{split}/harness_reward/{name}": tally.reward for name, tally in result.harnesses.items()}
    found |= {
        f"{split}/outcomes/{name}": result.total.outcomes.get(name, 0)
        for name in ("completed", "timeout", "crashed", "fault")
    }
    if isinstance(result, Update):
        found |= {f"learner/{name}": value for name, value in vars(result.learner).items()}
        found |= {f"batch/{name}": value for name, value in vars(result.counts).items() if isinstance(value, int)}
        found |= {f"batch/dropped_tokens/{name}": value for name, value in result.counts.dropped_tokens.items()}
        found |= {f"time/waiting/{name}": value for name, value in result.waits.items()}
        found |= {f"time/rollout/{name}": value for name, value in result.spent.items()}
        found |= {"time/update": result.seconds, "learner/learning_rate": result.learning_rate}
    return {name: value for name, value in found.items() if value is not None}


class Metrics(ExitStack):
    """TensorBoard's files in the run's folder, Weights & Biases if it is asked for, and any further `sinks`."""

    def __init__(self, settings: Campaign) -> None:
        super().__init__()
        self._settings, self._folder = settings, settings.run_dir / "tensorboard"
        self.sinks: list[Callable[[Scalars, int], object]] = [self._to_tensorboard]

    def __enter__(self) -> "Metrics":
        from tensorboard.summary import Writer

        remote = is_remote(self._folder)
        self._local = Path(self.enter_context(tempfile.TemporaryDirectory())) if remote else self._folder
        self._writer = Writer(str(self._local))
        self.callback(self._writer.close)
        if project := self._settings.wandb:
            self._join_wandb(project)
        return self

    def add(self, result: Result) -> None:
        for sink in self.sinks:
            sink(scalars_of(result), result.step)

    def _to_tensorboard(self, scalars: Scalars, step: int) -> None:
        for name, value in scalars.items():
            self._writer.add_scalar(name, value, step)
        self._writer.flush()
        if is_remote(self._folder):
            upload(self._local, self._folder)

    def _join_wandb(self, project: str) -> None:
        try:
            import wandb

            folder, name = self.enter_context(tempfile.TemporaryDirectory()), str(self._settings.run_dir)
            run = wandb.init(
                project=project, name=self._settings.run_dir.name, id=digest(name), resume="allow", dir=folder
            )
        except Exception as error:  # it is not installed, or has no key
            raise BadInput(f"wandb: {error}. It needs arborl[wandb], and WANDB_API_KEY") from error
        self.callback(run.finish)
        run.define_metric("*", step_metric="update")  # an evaluation may end after the next update
        self.sinks.append(lambda scalars, step: run.log(scalars | {"update": step}))
