"""One GRPO update: the gradient of every pack, then one optimiser step on float32 weights."""

import time
from collections.abc import Sequence

import torch
from torch import Tensor

from learner import loss, memory
from learner.head import chunks_of
from learner.report import UpdateReport
from learner.settings import LearnerSettings
from trees.attention import forest_attention
from trees.errors import Failure
from trees.packing import Pack
from trees.policy import Policy


class Trainer:
    def __init__(
        self,
        policy: Policy,
        settings: LearnerSettings,
        temperature: float = 1.0,
        dtype: torch.dtype = torch.float32,
        reference: Policy | None = None,
        imitating: bool = False,
    ) -> None:
        """`imitating` is for tokens that the policy did not sample: the loss is then their likelihood."""
        self.policy, self.settings, self.dtype = policy, settings, dtype
        self.optimizer = torch.optim.AdamW(policy.model.parameters(), weight_decay=settings.weight_decay, fused=True)
        self.chunk_size = memory.head_chunk_size(policy)
        self._temperature, self._reference, self._imitating = temperature, reference, imitating

    def update(self, packs: Sequence[Pack], learning_rate: float) -> UpdateReport:
        if not packs:  # a step on zero gradients would still move the weights, by momentum
            return UpdateReport()
        started = time.monotonic()
        sums = torch.stack([self.accumulate(pack) for pack in packs]).sum(0)
        gap, capped, kl = (sums / sum(len(pack.targets) for pack in packs)).tolist()
        norm = torch.nn.utils.clip_grad_norm_(self.policy.model.parameters(), self.settings.max_grad_norm)
        if not norm.isfinite():
            raise Failure("the gradient is not finite, so the update was not applied")
        self.optimizer.param_groups[0]["lr"] = learning_rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        return UpdateReport(time.monotonic() - started, float(norm), gap, capped, kl if self._reference else None)

    def accumulate(self, pack: Pack) -> Tensor:
        """Add a pack's gradient to the model's. Returns the sums of its gaps, capped weights and KL."""
        policy, cap = self.policy, self.settings.importance_cap
        sampled, advantages, weights = (
            torch.tensor(array, device=policy.device)
            for array in (pack.sampler_logprobs, pack.advantages, pack.weights)
        )
        reference = self.logprobs(self._reference, pack) if self._reference else None
        memory.set_recomputation(policy, not memory.activations_fit(policy, pack.forest, self.dtype))
        hidden = self._hidden(policy, pack)

        # Each chunk of the head runs forward and backward by itself, so its logits are freed at once.
        hidden_grad, sums = torch.zeros_like(hidden), torch.zeros(3, device=policy.device)
        for chunk in chunks_of(pack, self.chunk_size, policy.device):
            states, terms = hidden.detach()[chunk.positions].requires_grad_(), chunk.terms
            with self._autocast():
                logprobs = chunk.logprobs(policy.head, states, self._temperature)
            importance = loss.importance_weights(
                logprobs, logprobs.detach() if self._imitating else sampled[terms], cap
            )
            kl = torch.zeros_like(logprobs) if reference is None else loss.kl_estimate(logprobs, reference[terms])
            losses = importance * (loss.surrogate(logprobs, advantages[terms]) + self.settings.kl * kl)
            (losses * weights[terms]).sum().backward()
            assert states.grad is not None
            hidden_grad.index_add_(0, chunk.positions, states.grad)
            sums += torch.stack([(logprobs - sampled[terms]).abs(), importance >= cap, kl]).detach().sum(1)
        hidden.backward(hidden_grad)
        return sums

    @torch.no_grad()
    def logprobs(self, policy: Policy, pack: Pack) -> Tensor:
        """The log-probability of each of a pack's terms."""
        hidden, logprobs = self._hidden(policy, pack), torch.empty(len(pack.targets), device=policy.device)
        for chunk in chunks_of(pack, self.chunk_size, policy.device):
            with self._autocast():
                logprobs[chunk.terms] = chunk.logprobs(policy.head, hidden[chunk.positions], self._temperature)
        return logprobs

    def weights(self) -> dict[str, Tensor]:
        """The weights as the engine computes with them."""
        return {name: p.detach().to(self.dtype).cpu() for name, p in self.policy.model.named_parameters()}

    def _hidden(self, policy: Policy, pack: Pack) -> Tensor:
        attention = forest_attention(pack.forest, policy.device, self.dtype)
        with self._autocast():
            return policy.hidden(pack.forest.tokens, pack.forest.depths, attention)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.policy.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)
