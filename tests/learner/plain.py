"""The textbook losses, with one plain `transformers` pass for each call, to hold the learner against."""

from dataclasses import dataclass, field

import numpy as np
import torch
from peft import LoraConfig, get_peft_model

from learner.batch import Recipe, build_batch
from learner.building import build_trainer
from learner.ranks import count, like, rank, whole
from learner.settings import LearnerSettings
from tests.models import plain_logprobs, tiny_model
from trees.policy import Policy
from trees.records import tokens_of

CPU = torch.device("cpu")


def trainer_for(kind="llama", device=CPU, dtype=torch.float32, temperature=1.0, critic=False, shape=None, **settings):
    """Its reference has other weights than its policy, so that the KL is not 0."""

    def load(latest):
        return Policy(
            tiny_model(kind, seed=int(not latest and not critic and "lora_rank" not in settings), **shape or {}), 4096
        )

    return build_trainer(load, LearnerSettings(**settings), device, dtype, temperature, critic)


def batch_for(trainer, rollouts):
    recipe = Recipe(bool(trainer.critic), bool(trainer.settings.kl), trainer.settings.minibatches, count())
    return build_batch(rollouts, 1, recipe)[0][rank()]


@dataclass
class Case:
    """One update, in which no weight moves, by the learner and by the textbook."""

    kind: str = "llama"
    ppo: bool = False
    settings: dict = field(default_factory=dict)
    temperature: float = 0.7

    def distances(self, rollouts, device=CPU, dtype=torch.float32):
        trainer = trainer_for(self.kind, device, dtype, self.temperature, self.ppo, max_grad_norm=1e9, **self.settings)
        trainer.policy.head.chunk_size = 7
        networks, found = [trainer.policy, *([trainer.critic] if self.ppo else [])], {}
        models = [self._twin(network, device) for network in networks]
        for network in networks:
            network.masters.optimizer.register_step_pre_hook(lambda *_, n=network: found.__setitem__(n, self._grads(n)))
        trainer.update(batch_for(trainer, rollouts), 0.0)
        self._textbook(rollouts, trainer.settings, *models)
        expected = [torch.cat([weight.grad.flatten() for weight in model.twins]) for model in models]
        return [float((found[n] - grads).norm() / grads.norm()) for n, grads in zip(networks, expected, strict=True)]

    @staticmethod
    def _grads(network):
        return torch.cat([whole(weight.grad).flatten() for weight in network.masters.trained.values()])

    def _twin(self, network, device):
        """A plain model with the same weights. Adapters and the value head start at 0, so both are first made random."""
        model = tiny_model(self.kind).to(device)
        if self.settings.get("lora_rank"):
            targets = network.policy.model.peft_config["default"].target_modules
            get_peft_model(
                model, LoraConfig(r=self.settings["lora_rank"], lora_alpha=32, target_modules=targets)
            ).eval()
        weights, model.twins = dict(model.named_parameters()), []
        torch.manual_seed(2)
        for name, master in network.masters.trained.items():
            is_value = name in ("head.weight", "head.bias")
            twin = (
                torch.zeros(master.shape, device=device, requires_grad=True)
                if is_value
                else weights[network.model_name(name)]
            )
            if is_value or "lora_" in name:
                twin.data = 0.05 * torch.randn(twin.shape).to(device)
                with torch.no_grad():
                    master.copy_(like(twin.data, master))
            model.twins.append(twin)
        network.masters.refresh()
        return model

    def _textbook(self, rollouts, settings, model, critic=None):
        reference = tiny_model(self.kind, seed=int(not self.ppo and not settings.lora_rank)).to(model.device)
        losses = []
        for one in rollouts:
            calls = [(tokens_of(one.calls, i)[: c.prompt_length], c) for i, c in enumerate(one.calls) if not c.dropped]
            if not calls:
                continue
            new, start = (
                torch.cat([plain_logprobs(m, prompt, call.output_ids, self.temperature) for prompt, call in calls])
                for m in (model, reference)
            )
            old, sampled = new.detach(), torch.tensor(np.concatenate([c.logprobs for _, c in calls]), device=new.device)
            rewards = np.array([other.reward for other in rollouts if other.group == one.group])
            advantages, value_loss = (one.reward - rewards.mean()) / (rewards.std() + 1e-6), 0
            if critic:
                values = torch.cat([self._values(critic, prompt, call.output_ids) for prompt, call in calls])
                advantages, later, following = torch.zeros_like(old), 0.0, None
                for t in reversed(range(len(values))):
                    target = one.reward if following is None else settings.gamma * following
                    following = values[t].item()
                    advantages[t] = later = target - following + settings.gamma * settings.gae_lambda * later
                value_loss = (values - (values.detach() + advantages)) ** 2
            ratio, gap = (new - old).exp(), start.detach() - new
            loss = -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.28) * advantages)
            loss = (old - sampled).exp().clamp(max=2) * (loss + settings.kl * (gap.exp() - gap - 1))
            losses.append((loss + value_loss).mean())
        torch.stack(losses).mean().backward()

    @staticmethod
    def _values(critic, prompt, output):
        ids = torch.tensor([*map(int, prompt), *map(int, output)], device=critic.device)
        states = critic.base_model(ids[None]).last_hidden_state[0, len(prompt) - 1 : -1]
        return states / states.pow(2).mean(1, keepdim=True).sqrt() @ critic.twins[-2] + critic.twins[-1]
