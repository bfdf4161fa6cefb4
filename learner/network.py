"""A model's body with one head, walked over a pack: the policy, the KL reference, or the critic."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from learner import memory, ranks
from learner.head import Terms
from learner.held import Held
from learner.masters import Masters
from learner.settings import LearnerSettings
from trees.attention import forest_attention
from trees.forest import merge
from trees.packing import Pack
from trees.policy import Policy
from trees.records import as_tokens
from trees.vision.sight import Sight
from trees.walk import Move, alternating, plan_paths, plan_walk

Loss = Callable[[Tensor, Tensor], Tensor]  # from the numbers of some terms, and the network's outputs for them


@dataclass(frozen=True)
class Open:
    """A pass that has run forward, and not yet backward."""

    tokens: range
    attention: Held
    routes: Tensor | None
    loss: Tensor | None


class Network(nn.Module):
    def __init__(
        self, policy: Policy, head: nn.Module, device: torch.device, dtype: torch.dtype, settings: LearnerSettings
    ) -> None:
        super().__init__()
        self.policy, self.body, self.head = policy, policy.body, head
        self.device, self.dtype = device, dtype
        self.pass_tokens, self.recompute = settings.pass_tokens, settings.recompute
        names = {module: name for name, module in policy.model.named_modules()}
        self._body_name, self._head_name = names[policy.body], names[policy.head]
        self.masters = Masters(self, device, dtype, settings.weight_decay)

    def run(self, pack: Pack, loss: Loss | None = None) -> Tensor:
        """The output for each term. With a `loss`, its gradient is added to the master weights'."""
        by_position = np.argsort(pack.positions)
        positions, outputs = pack.positions[by_position], torch.zeros(len(pack.targets), device=self.device)
        held, idle = list[Open](), list[Open]()
        for move in self._plan(pack):
            tokens, stack = move.tokens, held if move.tokens else idle
            if not move.forward:
                self._close(stack.pop())
                continue
            terms = by_position[slice(*np.searchsorted(positions, as_tokens([tokens.start, tokens.stop])))]
            numbers = torch.tensor(terms, device=self.device)
            with torch.set_grad_enabled(loss is not None):
                found, attention, routes = self(pack, tokens, terms, tuple(held), move.holds)
                # FSDP takes the mean over ranks, and the loss is a sum over them.
                stack.append(Open(tokens, attention, routes, loss(numbers, found) * ranks.count() if loss else None))
            outputs[numbers] = found.detach()
            if move.holds:
                attention.rest()
            del found, attention
        self.policy.routing.replay = None
        return outputs

    def forward(
        self, pack: Pack, tokens: range, terms: Terms, stack: tuple[Open, ...], holds: bool
    ) -> tuple[Tensor, Held, Tensor | None]:
        policy, routes = self.policy, None
        part, places = (
            pack.forest.part(tokens.start, tokens.stop) if tokens else (merge([as_tokens([0])])[0], np.arange(0))
        )
        before = len(part.tokens) - max(len(tokens), 1)  # the path to this pass
        first = before if policy.on_trees else 0
        counts = [int(np.diff(np.searchsorted(places, [o.tokens.start, o.tokens.stop]))[0]) for o in stack]
        above = [(one.attention, count) for one, count in zip(stack, counts, strict=True) if count]
        attention = Held(partial(forest_attention, part, self.device, self.dtype, first), above, holds)
        if pack.routes is not None and tokens:
            routes = torch.tensor(pack.routes[places[first:]], device=self.device)
        policy.routing.replay = routes
        sight = Sight.of(policy.tower, part, first, pack.shown) if policy.tower else None
        hidden = policy.hidden(part.tokens[first:], part.depths[first:], attention, sight)[before - first :]
        return self.head(hidden, pack, terms, tokens.start, holds), attention, routes

    def model_name(self, name: str) -> str:
        """What `transformers` calls one of the policy's weights."""
        inner = name.partition(".")[2]
        return f"{self._body_name}.{inner}" if name.startswith("body.") else self._head_name + inner[4:]

    def _plan(self, pack: Pack) -> list[Move]:
        """FSDP needs every rank to go forward and backward at the same times, and to recompute if any does."""
        sizes, recomputing = zip(*ranks.gathered(memory.plan_passes(self, pack.forest)), strict=True)
        memory.set_recomputation(self.policy, any(recomputing))
        moves = plan_walk(pack.forest, min(sizes)) if self.policy.on_trees else plan_paths(pack.forest)
        if ranks.count() == 1:
            return moves
        moves, spare = alternating(moves)
        length, spare = map(max, zip(*ranks.gathered((len(moves), spare)), strict=True))
        padding = [Move(True), Move(False)] * ((length - len(moves)) // 2)
        return [Move(True)] * spare + moves + padding + [Move(False)] * spare

    def _close(self, finished: Open) -> None:
        if finished.loss is not None:
            self.policy.routing.replay = finished.routes  # for the layers that are recomputed
            finished.loss.backward()
