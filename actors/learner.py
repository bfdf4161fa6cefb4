"""The Learner actor. Its calls come one at a time, so each may hold the actor until it is done."""

from actors.base import Actor
from actors.messages import Pack, UpdateReport, message
from actors.weights import Arrays, to_arrays
from campaign.ledger import Ledger
from trees.errors import Failure


class Learner(Actor):
    @message
    async def start(self, threads: int, checkpoint: int) -> int:
        """Load the checkpoint of that step, or the starting model for 0. Returns the size of a pack."""
        import torch

        from learner.memory import default_pack_tokens
        from learner.state import load_trainer

        torch.set_flush_denormal(True)  # the head's gradient is full of them, and they are slow
        torch.set_num_threads(threads)
        settings, self._checkpoints = self.settings, Ledger(self.settings.run_dir).checkpoints
        folder = self._checkpoints.path(checkpoint) if checkpoint else None
        self._trainer = load_trainer(self.setup.model, folder, settings.learner, settings.temperature)
        self.log.info("started", checkpoint=checkpoint, dtype=self._trainer.dtype, threads=threads)
        return settings.learner.pack_tokens or default_pack_tokens(self._trainer.policy.device)

    @message
    async def update(self, packs: tuple[Pack, ...], learning_rate: float) -> UpdateReport:
        report = self._trainer.update(packs, learning_rate)
        self.log.info("updated", **vars(report))
        return report

    async def weights(self) -> Arrays:
        return to_arrays(self._trainer.weights())

    @message
    async def save(self, step: int) -> None:
        from learner.state import save_trainer

        try:
            with self._checkpoints.writing(step, self.settings.learner.keep_checkpoints) as folder:
                save_trainer(self._trainer, self.setup.model, folder)
        except Exception as error:  # torch and safetensors each have their own word for a full disk
            raise Failure(f"{self._checkpoints.path(step)} could not be written: {error}") from error
        self.log.info("saved", step=step)
