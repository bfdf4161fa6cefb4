"""`arborl train` and `arborl eval`, from a plan to the end of the run."""

import asyncio
import shutil
import tempfile
from collections.abc import Coroutine, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from actors.base import Actor, open_log
from actors.cluster import ray_session
from actors.coordinator import Coordinator
from campaign.check import trial_plan, try_solutions
from campaign.ledger import Ledger
from campaign.opening import open_run
from campaign.plan import Plan
from campaign.progress import Progress, evaluation_line, printable
from campaign.setup import Secrets, Setup, sandbox_of
from campaign.warm_start import warm_model
from sandboxes.settings import SandboxSettings
from trees.errors import Failure


def run_campaign(plan: Plan, training: bool, stand_ins: Mapping[str, type[Actor]] | None = None) -> None:
    """`stand_ins` take the place of the actors that they name, for a benchmark."""
    settings, ledger = plan.settings, Ledger(plan.settings.run_dir.resolve())
    secrets = Secrets.read(settings)
    with ledger.locked():
        sandbox = asyncio.run(_prepare(plan, secrets, first_training=training and not ledger.rollout_ids("train")))
        setup = Setup(settings.model_copy(update={"sandbox": sandbox}), open_run(plan, ledger, training), secrets)
        if _is_done(plan, ledger, training):
            print(f"Nothing is left to do in {ledger.folder}.")
            if not training:
                print(*map(evaluation_line, ledger.evaluations().values()), sep="\n")
            return
        if settings.warm_start and not settings.engine.url:
            setup = replace(setup, model=warm_model(plan, setup))
        log = open_log(ledger.folder, "coordinator", to_console=False)
        log.info("started", step=ledger.step(), steps=settings.steps, training=training)
        with Progress(settings.steps if training else 0) as progress, ray_session():
            from actors.team import Team

            team = Team(setup, training, stand_ins or {})
            coordinator = Coordinator(plan, ledger, team, progress)
            work = coordinator.train() if training else coordinator.evaluate()
            try:
                asyncio.run(_until_first_ends(work, team.watch(), _publish_progress(ledger, progress)))
            except BaseException:
                log.exception("stopped")
                raise
        shutil.rmtree(ledger.folder / "weights", ignore_errors=True)
        log.info("finished", step=ledger.step())


def run_trial(plan: Plan) -> None:
    """The end of `arborl check` on GPUs or vLLM. It runs beside the run's folder, which every node sees."""
    plan.settings.run_dir.parent.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="check-", dir=plan.settings.run_dir.parent))
    print(f"trying two small updates, in {folder}")
    run_campaign(trial_plan(plan, folder), training=True)
    if not Ledger(folder).update(2).learner.moved:
        raise Failure(f"the trial had nothing to learn from. `arborl show {folder}` shows a rollout")
    shutil.rmtree(folder)
    print("ok: the walk's gradient, an update, the transfer of weights, and a checkpoint")


async def _prepare(plan: Plan, secrets: Secrets, first_training: bool) -> SandboxSettings:
    """Returns the sandbox's settings, with the backend that works."""
    if plan.skipped:
        print(f"{len(plan.skipped)} unsupported tasks are left out. `arborl check` lists them.")
    sandbox = sandbox_of(plan.settings, secrets)
    await sandbox.require(plan.needs_images(), plan.installs())
    if first_training:
        await try_solutions(plan, sandbox, lambda line: print(printable(line)))
    return sandbox.settings


def _is_done(plan: Plan, ledger: Ledger, training: bool) -> bool:
    step = ledger.step() if training else 0
    trained = not training or (step >= plan.settings.steps and step in (0, *ledger.checkpoints.steps()))
    return trained and (not plan.evaluates(step) or step in ledger.evaluations())


async def _until_first_ends(*jobs: Coroutine[Any, Any, None]) -> None:
    tasks = list(map(asyncio.create_task, jobs))
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    error = done.pop().exception()
    while isinstance(error, BaseExceptionGroup):  # many rollouts fail for one reason
        error = error.exceptions[0]
    if error:
        raise error


async def _publish_progress(ledger: Ledger, progress: Progress) -> None:
    while True:
        ledger.write_live(progress.live())
        await asyncio.sleep(1)
