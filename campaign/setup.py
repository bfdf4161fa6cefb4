"""All that a worker is told of a campaign, and the parts that it builds from that, with or without Ray."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from campaign.settings import Campaign
from grading.judge import Judge
from proxy.endpoint import Endpoint, api_key
from proxy.engine import Engine
from proxy.hosted import HostedResponder
from proxy.recorder import Recorder
from proxy.responder import Responder, Sampling
from sandboxes.sandbox import Sandbox, granted_variables
from trees.lineage import digest
from trees.model_folder import ModelFolder


@dataclass(frozen=True)
class Secrets:
    """Read from the driver's environment, and only ever held in memory."""

    variables: dict[str, str] = field(repr=False)
    engine_key: str = field(repr=False)
    judge_key: str = field(repr=False)

    @classmethod
    def read(cls, settings: Campaign) -> "Secrets":
        judge_key = api_key(settings.judge, "judge") if settings.judge else ""
        return cls(granted_variables(settings.sandbox), api_key(settings.engine, "engine"), judge_key)


def sandbox_of(settings: Campaign, secrets: Secrets, purpose: str = "run") -> Sandbox:
    urls = [section.url for section in (settings.engine, settings.judge) if section and section.url]
    urls += settings.engine.servers
    never = [(url.host or "", url.port or 0) for url in urls]
    return Sandbox(settings.sandbox, secrets.variables, digest(purpose, str(settings.run_dir.resolve())), never)


@dataclass(frozen=True)
class Setup:
    settings: Campaign
    model: ModelFolder
    secrets: Secrets
    identity: dict[str, Any] = field(default_factory=dict)  # as in the run's folder

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.settings.temperature, self.settings.max_new_tokens, self.model.context_length)

    def sandbox(self) -> Sandbox:
        return sandbox_of(self.settings, self.secrets)

    def judge(self) -> Judge | None:
        judge = self.settings.judge
        return Judge(Endpoint(judge, judge.model, self.secrets.judge_key)) if judge else None

    def recorder(self, engine: Engine | None, journals: Path | None = None) -> Recorder:
        """With no engine, the model is a hosted one."""
        from proxy.rendering.load import load_renderer
        from proxy.tokens import TokenResponder

        responder: Responder
        if engine:
            responder = TokenResponder(load_renderer(self.model), engine, self.sampling)
        else:
            endpoint = Endpoint(self.settings.engine, self.settings.model, self.secrets.engine_key)
            responder = HostedResponder(endpoint, self.sampling)
        return Recorder(responder, self.secrets.variables, journals)
