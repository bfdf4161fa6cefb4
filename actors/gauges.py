"""A run's figures as Prometheus metrics, which Ray exports.

`train/outcomes/fault` becomes `ray_arborl_train_outcomes{kind="fault"}`.
"""

from ray.util.metrics import Gauge

from campaign.metrics import Scalars


class Gauges:
    def __init__(self, run: str) -> None:
        self._run, self._gauges = run, dict[str, Gauge]()

    def __call__(self, scalars: Scalars, step: int) -> None:
        for path, value in (scalars | {"run/step": step}).items():
            section, figure, *kind = path.split("/", 2)
            if (name := f"arborl_{section}_{figure}") not in self._gauges:
                self._gauges[name] = Gauge(name, f"{section}/{figure}", tag_keys=("run", "kind"))
            self._gauges[name].set(value, {"run": self._run, "kind": "".join(kind)})
