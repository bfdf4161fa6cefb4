"""`arborl train` and `arborl eval`, from a plan to the end of the run."""

import asyncio
import os
import signal
import time
from collections.abc import Callable, Mapping
from dataclasses import replace

from actors.cluster import ray_session
from actors.coordinator import Coordinator
from actors.logs import open_log
from campaign.check import trial_plan, try_solutions
from campaign.ledger import Ledger
from campaign.metrics import Metrics
from campaign.opening import open_run
from campaign.plan import Plan
from campaign.progress import Progress, evaluation_line, printable
from campaign.rigging import Rigging
from campaign.setup import Secrets, Setup, sandbox_of
from campaign.warm_start import warm_model
from sandboxes.settings import SandboxSettings
from trees.errors import BadInput, Failure
from trees.racing import until_first_ends
from trees.storage import remove

JOB_FOLDER = "working_dir_files"  # where Ray unpacks a job's --working-dir
StandIns = Callable[[], Mapping[str, type]]
SIGNALS = (signal.SIGINT, signal.SIGTERM)


def run_campaign(plan: Plan, stand_ins: StandIns = dict) -> None:
    """For a benchmark, `stand_ins` gives classes to take the place of the actors that they name."""
    run_dir = plan.settings.run_dir.resolve()
    if JOB_FOLDER in run_dir.parts:
        raise BadInput(
            f"run_dir: {run_dir} is in the job's temporary folder, so the next job would start from nothing. "
            "Give a folder on a mount that all nodes share, or s3://..."
        )
    ledger = Ledger(run_dir)
    # Only `train` makes a warm start. Where it has made one, that is the folder's version 0 for every command.
    warm_start = plan.settings.warm_start if plan.trains or ledger.warm.checkpoints.steps() else None
    plan.settings = plan.settings.model_copy(update={"run_dir": run_dir, "warm_start": warm_start})
    settings, secrets = plan.settings, Secrets.read(plan.settings)
    with ledger.lock.held():
        is_new = plan.trains and not ledger.step() and not ledger.rollout_ids("train", 1)
        sandbox = asyncio.run(_prepare(plan, secrets, first_training=is_new))
        model = open_run(plan, ledger)
        setup = Setup(settings.model_copy(update={"sandbox": sandbox}), model, secrets, ledger.run().identity)
        if _is_done(plan, ledger):
            print(f"Nothing is left to do in {ledger.folder}.")
            if not plan.trains:
                print(*map(evaluation_line, ledger.evaluations().values()), sep="\n")
            return
        if settings.warm_start and not settings.engine.url:
            setup = replace(setup, model=warm_model(plan, setup))
        _run_actors(plan, setup, ledger, stand_ins)
        ledger.remove_weights()
        if not _is_done(plan, ledger):
            raise Failure(
                f"stopped after update {ledger.step()}, with everything saved. The same command resumes the run"
            )


def _run_actors(plan: Plan, setup: Setup, ledger: Ledger, stand_ins: StandIns) -> None:
    settings, log = plan.settings, open_log(ledger.folder, "coordinator", to_console=False)
    log.info("started", step=ledger.step(), steps=settings.steps, purpose=plan.purpose)
    with Metrics(settings) as metrics, Progress(settings.steps if plan.trains else 0) as progress, ray_session():
        from actors.gauges import Gauges
        from actors.team import Team

        metrics.sinks.append(Gauges(ledger.folder.name))
        progress.listeners.append(metrics.add)
        team = Team(plan, setup, progress, stand_ins())
        try:
            rigging = Rigging(plan, setup) if settings.rig and plan.purpose != "eval" else None
            asyncio.run(_run(Coordinator(plan, ledger, team, progress, rigging)))
        except BaseException:
            log.exception("stopped")
            raise
    log.info("finished", step=ledger.step())


async def _run(coordinator: Coordinator) -> None:
    loop, progress = asyncio.get_running_loop(), coordinator.progress

    def stop() -> None:
        if not coordinator.stopping.is_set():  # `timeout` sends its signal twice
            progress.say("saving, and then stopping. Ctrl-C again stops at once, which loses nothing either")
        coordinator.stopping.set()
        for number in SIGNALS:
            loop.remove_signal_handler(number)

    async def publish_progress() -> None:
        while True:
            coordinator.ledger.lock.check()
            await asyncio.to_thread(coordinator.ledger.lock.write_live, progress.live())
            await asyncio.sleep(1)

    for number in SIGNALS:
        loop.add_signal_handler(number, stop)
    work = {"train": coordinator.train, "eval": coordinator.evaluate, "rig": coordinator.rig}[coordinator.plan.purpose]
    await until_first_ends(work(), coordinator.team.stations.run(), publish_progress())


def run_trial(plan: Plan) -> None:
    """The end of `arborl check` on GPUs or vLLM. It runs beside the run's folder, which every node sees."""
    folder = plan.settings.run_dir.resolve().with_name(f"check-{os.getpid()}-{int(time.time())}")
    print(f"trying two small updates, in {folder}")
    run_campaign(trial_plan(plan, folder))
    if not Ledger(folder).update(2).learner.moved:
        raise Failure(f"the trial had nothing to learn from. `arborl show {folder}` shows a rollout")
    remove(folder)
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


def _is_done(plan: Plan, ledger: Ledger) -> bool:
    if plan.purpose == "rig":
        return ledger.variants.exists()
    step = ledger.step() if plan.trains else 0
    trained = not plan.trains or (step >= plan.settings.steps and step in (0, *ledger.checkpoints.steps()))
    return trained and (not plan.evaluates(step) or step in ledger.evaluations())
