"""`arborl train` and `arborl eval`, from a plan to the end of the run."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from actors.base import Setup, open_log
from actors.cluster import ray_session
from actors.coordinator import Coordinator
from campaign.ledger import Ledger
from campaign.opening import open_run
from campaign.plan import Plan
from campaign.progress import Progress, evaluation_line
from sandboxes.bubblewrap import Bubblewrap


def run_campaign(plan: Plan, training: bool) -> None:
    settings, ledger = plan.settings, Ledger(plan.settings.run_dir.resolve())
    asyncio.run(Bubblewrap(settings.sandbox).require())
    with ledger.locked():
        model = open_run(plan, ledger, training)
        if _is_done(plan, ledger, training):
            print(f"Nothing is left to do in {ledger.folder}.")
            if not training:
                print(evaluation_line(ledger.evaluations()[0]))
            return
        log = open_log(ledger.folder, "coordinator", to_console=False)
        log.info("started", step=ledger.step(), steps=settings.steps, training=training)
        with Progress(settings.steps if training else 0) as progress, ray_session():
            from actors.team import Team

            team = Team(Setup(settings, model, plan.sampling(model)), training)
            coordinator = Coordinator(plan, ledger, team, progress)
            work = coordinator.train() if training else coordinator.evaluate()
            try:
                asyncio.run(_until_first_ends(work, team.watch(), _publish_progress(ledger, progress)))
            except BaseException:
                log.exception("stopped")
                raise
        log.info("finished", step=ledger.step())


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
