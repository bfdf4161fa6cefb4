"""Supervised training on successful rollouts, before the first update. Its result is version 0."""

import asyncio
import random
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path

from campaign.devices import local_pools
from campaign.hardware import learner_bytes, local_hardware, local_slots
from campaign.ledger import Ledger
from campaign.plan import Assignment, Plan
from campaign.rollouts import roll_out
from campaign.setup import Setup
from campaign.teacher import Teacher
from sandboxes.harness import traits_of
from trees.errors import BadInput
from trees.model_folder import ModelFolder
from trees.records import Rollout
from trees.storage import fetched, is_remote


def warm_model(plan: Plan, setup: Setup) -> ModelFolder:
    """Made once, in the run's `warm` folder, which is laid out as a run of its own."""
    ledger = Ledger(setup.settings.run_dir.resolve()).warm
    if not ledger.checkpoints.steps():
        # In a process of its own, so that the driver never holds torch, or a GPU.
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            process.submit(_check_fit, setup).result()
            asyncio.run(_record_solutions(plan, setup, ledger))
            if not (chosen := list(_successes(plan, ledger))):
                raise BadInput("warm_start: no rollout scored min_reward on a task that is not held out")
            print(f"warm start: training on {len(chosen)} rollouts", flush=True)
            process.submit(_train, setup, chosen, ledger.folder).result()
    folder = ledger.checkpoints.path(1)
    return replace(setup.model, path=fetched(folder), origin=str(folder) if is_remote(folder) else "")


def _check_fit(setup: Setup) -> None:
    assert setup.model.shape
    needed, hardware = (
        learner_bytes(setup.settings.model_copy(update={"algorithm": "grpo"}), setup.model.shape),
        local_hardware(),
    )
    if hardware.gpus and needed > hardware.gpu_bytes:
        raise BadInput(f"warm_start: it runs on one GPU, and needs {needed / 1e9:.0f} GB. Set learner.lora_rank")


async def _record_solutions(plan: Plan, setup: Setup, ledger: Ledger) -> None:
    judge, recorded = setup.judge(), set(ledger.rollout_ids())
    slots = local_slots(setup.settings.sandbox)

    async def record(assignment: Assignment) -> None:
        async with slots, setup.recorder(Teacher(assignment.task, traits_of(assignment.harness))) as proxy:
            rollout = await roll_out(assignment, supplies, proxy, setup.sampling, judge)
        if rollout.reward is not None:
            ledger.write_rollout(rollout)

    pairs = ((task, harness) for task in plan.warm_tasks for harness in plan.harnesses if harness.preset)
    assignments = (plan.group("train", 0, number, *pair, 1)[0] for number, pair in enumerate(pairs))
    async with local_pools(setup.settings) as pools:
        supplies = setup.supplies(pools)
        await asyncio.gather(*(record(assignment) for assignment in assignments if assignment.id not in recorded))


def _successes(plan: Plan, own: Ledger) -> Iterator[tuple[Path, str]]:
    settings, held_out = plan.settings.warm_start, {task.id for task in plan.eval_tasks}
    assert settings
    for ledger in (own, *map(Ledger, settings.runs)):
        for rollout in map(ledger.rollout, ledger.rollout_ids()):
            succeeded = rollout.reward is not None and rollout.reward >= settings.min_reward
            if succeeded and rollout.task not in held_out and any(not call.dropped for call in rollout.calls):
                yield ledger.folder, rollout.id


def _train(setup: Setup, chosen: list[tuple[Path, str]], folder: Path) -> None:

    import torch

    from learner.building import load_trainer
    from learner.imitation import imitate
    from learner.state import Snapshot
    from proxy.rendering.load import load_renderer
    from proxy.rendering.recast import recast

    settings, renderer = setup.settings, load_renderer(setup.model)
    warm = settings.warm_start
    assert warm
    trainer = load_trainer(
        setup.model, None, settings.learner.model_copy(update={"kl": 0, "epochs": 1}), 1.0, imitating=True
    )

    def calls_of(rollout: Rollout) -> Rollout:
        return replace(rollout, calls=recast(rollout.calls, renderer, setup.model.context_length))

    for epoch in range(1, warm.epochs + 1):
        order = random.Random(f"{settings.seed} warm {epoch}").sample(chosen, len(chosen))
        rollouts = (calls_of(Ledger(run).rollout(rollout_id)) for run, rollout_id in order)
        loss = imitate(trainer, rollouts, warm.batch_size, warm.learning_rate)
        print(f"warm start: epoch {epoch}/{warm.epochs}, loss {loss:.3f} a token", flush=True)
    checkpoints = Ledger(folder).checkpoints
    Snapshot().add_model(trainer.policy, setup.model, torch.float32).write(filled := checkpoints.begin(1))
    checkpoints.commit(filled, 1)
