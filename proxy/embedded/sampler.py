"""Continuous batching: each step admits what fits, runs one forward pass, and samples."""

import random
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from proxy.embedded.cache import PrefixCache
from proxy.embedded.paths import Paths
from proxy.embedded.store import Piece, Store
from proxy.engine import Finish, Sample, SampleRequest
from proxy.grammar import Grammars, Matcher
from trees.errors import Failure
from trees.policy import Policy, restrict
from trees.records import Allowed, Routes, Shown, Tokens, as_tokens
from trees.shown import Keys

MAX_RUNNING = 512
BLOCK = 128  # tokens of the vocabulary


@dataclass(eq=False)
class Sequence:
    request: SampleRequest
    draws: random.Random
    waiting_since: float | None
    matcher: "Matcher | None"
    prompt: Tokens  # keyed, as the cache holds it
    images: dict[int, Shown]
    masks: list[bytes] = field(default_factory=list)
    routes: list[Routes] = field(default_factory=list)
    waited: float = 0.0
    path: Tokens = field(default_factory=lambda: as_tokens([]))
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)

    @property
    def remaining(self) -> int:
        return self.request.max_tokens - len(self.ids)

    def stop_waiting(self) -> None:
        if self.waiting_since is not None:
            self.waited += time.monotonic() - self.waiting_since
        self.waiting_since = None

    def result(self, finish: Finish) -> Sample:
        self.stop_waiting()
        logprobs = np.array(self.logprobs, np.float32)
        allowed = Allowed.of(self.masks) if self.masks else None
        routes = np.concatenate(self.routes) if self.routes else None
        return Sample(as_tokens(self.ids), logprobs, as_tokens(self.versions), finish, self.waited, allowed, routes)


class Sampler:
    def __init__(self, policy: Policy, cache_tokens: int, tokenizer: Any = None) -> None:
        self.policy, self.version = policy, 0
        self.cache = PrefixCache(cache_tokens)
        self.computed_tokens = 0
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self._store = (Store if policy.on_trees else Paths)(policy, self.cache)
        self._tokenizer, self._grammars = tokenizer, Grammars(tokenizer)
        self._keys = Keys()
        self._step_tokens = 4096 if policy.device.type == "cuda" else 1024

    def add(self, request: SampleRequest, since: float | None = None) -> None:
        if len(request.prompt) + request.max_tokens > self.cache.capacity:
            raise ValueError(f"the request does not fit in a cache of {self.cache.capacity} tokens")
        if request.images and not self.policy.tower:
            raise ValueError("the request has images, and the model reads only text")
        keyed = self._keys.keyed(request.prompt, request.images)
        matcher = self._grammars.matcher(request.grammar, request.end_ids) if request.grammar else None
        self.waiting.append(Sequence(request, random.Random(request.seed), since or time.monotonic(), matcher, *keyed))

    def cancel(self, request_id: str) -> Sample | None:
        for queue in (self.running, self.waiting):
            for sequence in queue:
                if sequence.request.id == request_id:
                    queue.remove(sequence)
                    self.cache.release(sequence.path)
                    return sequence.result("cancelled")
        return None

    def abandon(self) -> list[str]:
        """After a failed step: forget what it half computed, and give up the requests that were in it."""
        self._store.forget()
        request_ids = [sequence.request.id for sequence in self.running]
        for request_id in request_ids:
            self.cancel(request_id)
        return request_ids

    @torch.no_grad()
    def load(self, version: int, weights: Mapping[str, Tensor] | None) -> None:
        """Serve another version; None means that the weights are the same. Replies under way go on.

        Everything cached is computed again, so each token comes wholly from the version it names.
        """
        if weights is not None:
            parameters = {name: p for name, p in self.policy.model.named_parameters() if p.requires_grad}  # or adapters
            ours, theirs = ({(name, t.shape) for name, t in side.items()} for side in (parameters, weights))
            if ours != theirs:
                raise Failure(f"version {version} does not fit the engine's model, at {min(ours ^ theirs)[0]}")
            for sequence in self.running:
                sequence.waiting_since = sequence.waiting_since or time.monotonic()
            for name, parameter in parameters.items():
                parameter.copy_(weights[name])
            self._store.forget()
        self.version = version

    @torch.inference_mode()
    def step(self) -> dict[str, Sample]:
        """One forward pass. Returns the samples that it finished, by request id."""
        self._admit()
        pieces, ready = self._plan()
        if not pieces:
            return {}
        rows = {slot: row for row, slot in enumerate({int(sequence.path[-1]) for sequence in ready})}
        logits = self._store.forward(pieces, list(rows))
        self.computed_tokens += sum(piece.count for piece in pieces)
        if not ready:
            return {}
        finished = {}
        masks = [sequence.matcher.compute_bitmask() if sequence.matcher else None for sequence in ready]
        drawn = _draw(restrict(logits[[rows[int(sequence.path[-1])] for sequence in ready]], masks), ready)
        for sequence, mask, token, logprob in zip(ready, masks, *drawn, strict=True):
            if sequence.matcher and mask:
                sequence.matcher.consume_token(token)
                sequence.masks.append(mask)
            if self._store.routes is not None:
                first = -1 if sequence.ids else sequence.request.routes_from
                sequence.routes.append(self._store.routes[sequence.path[first:]])
            sequence.stop_waiting()
            sequence.ids.append(token)
            sequence.logprobs.append(logprob)
            sequence.versions.append(self.version)
            if finish := self._finish(sequence):
                self.running.remove(sequence)
                self.cache.release(sequence.path)
                finished[sequence.request.id] = sequence.result(finish)
            else:
                sequence.path = self.cache.extend(sequence.path, [token])
        return finished

    def _admit(self) -> None:
        """In order of arrival, and only with room for every reply's limit, so none is ever put out."""
        promised = sum(sequence.remaining for sequence in self.running)
        while self.waiting and len(self.running) < MAX_RUNNING:
            prompt, remaining = self.waiting[0].prompt, self.waiting[0].remaining
            found = self.cache.find(prompt)
            needed = len(prompt) - self.cache.count_held(found) + remaining
            if self.cache.held + promised + needed > self.cache.capacity:
                return
            sequence = self.waiting.popleft()
            self.cache.hold(found)
            sequence.path = self.cache.extend(found, prompt[len(found) :].tolist())
            self.running.append(sequence)
            promised += remaining

    def _plan(self) -> tuple[list[Piece], list[Sequence]]:
        """What to compute now, each slot once, and the sequences that can then draw a token."""
        computed, room = self.cache.computed, self._step_tokens
        pieces, ready, last_slots = [], [], set()
        for sequence in self.running:
            path = sequence.path
            if (last := int(path[-1])) not in last_slots:
                # Logits are not cached, so the last slot is run even if its keys are there.
                start = min(int(np.count_nonzero(computed[path])), len(path) - 1)
                stop = len(path) if start == len(path) - 1 else min(len(path), start + max(room, 0))
                if stop > start:
                    pieces.append(Piece(path[:stop], stop - start, sequence.images))
                    computed[path[start:stop]] = True
                    room -= stop - start
                if stop < len(path):
                    continue
                last_slots.add(last)
            ready.append(sequence)
        return pieces, ready

    def _finish(self, sequence: Sequence) -> Finish | None:
        request = sequence.request
        if sequence.ids[-1] in request.end_ids:
            return "end"
        if request.stop:
            # A token holds at least one byte, so a stop string that just ended lies within this many.
            tail = self._tokenizer.decode(sequence.ids[-max(len(stop.encode()) for stop in request.stop) - 1 :])
            if any(stop in tail for stop in request.stop):
                return "stop"
        return None if sequence.remaining else "length"


def _draw(logits: Tensor, sequences: list[Sequence]) -> tuple[list[int], list[float]]:
    """Invert each row's distribution at one number from the sequence's own seed. Temperature 0 is greedy."""
    settings = [(sequence.request.temperature, sequence.draws.random()) for sequence in sequences]
    temperatures, draws = torch.tensor(settings, dtype=torch.float64, device=logits.device).split(1, 1)
    probabilities = (logits / temperatures.float().clamp(min=1e-6)).softmax(-1)
    # First a block of tokens and then one in it, since a running sum over all would take longer than the softmax.
    blocks = pad(probabilities, (0, -logits.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK))
    block, draws = _invert(blocks.sum(-1), draws)
    tokens = block * BLOCK + _invert(blocks[torch.arange(len(blocks), device=logits.device), block[:, 0]], draws)[0]
    tokens = tokens.clamp(max=logits.shape[1] - 1)  # a row that is not finite must fail alone
    return tokens[:, 0].tolist(), probabilities.gather(1, tokens).log()[:, 0].tolist()


def _invert(weights: Tensor, draws: Tensor) -> tuple[Tensor, Tensor]:
    """The weight that each draw from 0 to 1 falls in, which is never one of 0, and where in that it falls."""
    edges = pad(weights.cumsum(-1, dtype=torch.float64), (1, 0))
    targets = draws.clamp(max=1 - 1e-12) * edges[:, -1:]
    above = torch.searchsorted(edges, targets, right=True).clamp(1, weights.shape[1])
    low, high = edges.gather(1, above - 1), edges.gather(1, above)
    return above - 1, (targets - low) / (high - low)
