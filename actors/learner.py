"""The Learner actor: one rank. Its calls come one at a time, so each may hold the actor until it is done."""

import asyncio
import os
import socket
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler

import ray

from actors.base import Actor
from actors.messages import Batch, Handle, Sample, SampleRequest, UpdateReport, message
from actors.weights import Arrays, to_arrays
from campaign.ledger import Ledger
from trees.errors import Failure
from trees.storage import fetched, location


class Learner(Actor):
    @message
    async def meeting(self) -> str:
        """Where the ranks can meet. Torch's own store listens on every address, so under a private Ray it is a file."""
        if self.address == "127.0.0.1":
            return f"file://{ray.get_runtime_context().get_temp_dir()}/ranks-{os.getpid()}"
        with socket.create_server((self.address, 0)) as free:
            return f"tcp://{self.address}:{free.getsockname()[1]}"

    @message
    async def load(self, threads: int, checkpoint: int, rank: int, count: int, meeting: str) -> None:
        """Load the checkpoint of that step, or the starting model for 0."""
        import torch

        from learner import ranks
        from learner.building import load_trainer
        from learner.state import Snapshot
        from trees.policy import choose_device

        torch.set_flush_denormal(True)  # the head's gradient is full of them, and they are slow
        torch.set_num_threads(threads)
        settings, self._rank = self.settings, rank
        if self.address == "127.0.0.1":  # a private Ray
            os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        ranks.join(rank, count, meeting, choose_device(), settings.patience)
        self.check_storage()
        self.setup = self.local_setup()
        folder = fetched(Ledger(settings.run_dir).checkpoints.path(checkpoint)) if checkpoint else None
        critic = settings.algorithm == "ppo"
        self._trainer = load_trainer(self.setup.model, folder, settings.learner, settings.temperature, critic=critic)
        self._snapshots: dict[bool, Snapshot] = {}
        self._senders: dict[str, Callable[[], None]] = {}
        policy = self._trainer.policy
        self.log.info("started", rank=rank, checkpoint=checkpoint, dtype=policy.dtype, on_trees=policy.policy.on_trees)

    @message
    async def update(self, batch: Batch, learning_rate: float, policy_moves: bool) -> UpdateReport:
        report = self._trainer.update(batch, learning_rate, policy_moves)
        self.log.info("updated", rank=self._rank, **vars(report))
        return report

    @message
    async def gap(self, request: SampleRequest, sample: Sample) -> float:
        from learner.proof import sampler_gap

        return sampler_gap(self._trainer.policy, request.prompt, sample.ids, sample.logprobs, sample.routes)

    async def weights(self) -> Arrays | None:
        weights = self._trainer.weights()
        return None if self._rank else to_arrays(weights)

    @message
    async def base(self) -> bytes:
        """Handles by which another process on this GPU can use the frozen weights where they lie."""
        import torch.multiprocessing  # noqa: F401 (it teaches the pickler about tensors)

        return bytes(ForkingPickler.dumps(self._trainer.frozen_weights()))

    @message
    async def snapshot(self, whole: bool) -> None:
        """Copy out a whole checkpoint, or only what an engine needs."""
        from learner.state import checkpoint_of, engine_weights_of

        self._snapshots[whole] = (checkpoint_of if whole else engine_weights_of)(self._trainer, self.setup.model)

    @message
    async def write(self, whole: bool, folder: str) -> None:
        """In a thread, so that updates go on."""
        try:
            await asyncio.to_thread(self._snapshots.pop(whole).write, location(folder))
        except Exception as error:  # safetensors has its own word for a full disk
            raise Failure(f"{folder} could not be written: {error}") from error

    async def connect(self, engine: Handle, workers: int) -> None:
        """Open a line for NCCL to one vLLM replica."""
        from learner import ranks, transfer

        with socket.create_server((self.address, 0)) as free:
            host, port = ranks.gathered((self.address, free.getsockname()[1]))[0]
        control = transfer.Control(lambda path, body: asyncio.run(engine.ask("post", path, body)))
        self._senders[engine.name] = await asyncio.to_thread(
            transfer.connect, self._trainer.policy, host, port, workers, control
        )

    @message
    async def send(self, engine: str) -> None:
        await asyncio.to_thread(self._senders[engine])
