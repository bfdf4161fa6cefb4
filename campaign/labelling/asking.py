"""A frozen model at work on many things: so many at a time, with each reply checked and each failure named."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from campaign.models import find_model
from campaign.setup import frozen_model
from campaign.tasks.task import read_fields
from grading.checklist import Unjudged
from grading.judge import TRANSCRIPT_CHARACTERS
from grading.models import ATTEMPTS, FrozenModel, ModelFault, as_data, fitted
from grading.settings import ModelSettings
from proxy.endpoint import api_key
from sandboxes.job import SandboxFault
from trees.errors import BadInput, Failure

Say = Callable[[str], None]
MOST_FAULTS = 20  # one after another


def model_named(name: str, url: str | None, api_key_env: str | None, concurrency: int) -> FrozenModel:
    given = {"model": name, "url": url, "api_key_env": api_key_env, "concurrency": concurrency}
    if not (settings := read_fields(ModelSettings, given)).url:
        find_model(name, Path.cwd())
    return frozen_model(settings, api_key(settings, "model"))


async def ask[Shape: BaseModel, T](
    model: FrozenModel,
    instructions: str,
    data: Callable[[int], Any],
    shape: type[Shape],
    accept: Callable[[Shape], T],
    seed: int = 0,
) -> T:
    """`data` is given the characters that it may take. If `accept` raises BadInput, the model is told why."""
    objections = list[str]()

    async def fill(room: int) -> Shape:
        advice = (f"An earlier reply was refused: {objection}" for objection in objections[-1:])
        return await model.fill(as_data(instructions, data(room), *advice), shape, ATTEMPTS * seed + len(objections))

    while len(objections) < ATTEMPTS:
        try:
            return accept(await fitted(fill, TRANSCRIPT_CHARACTERS))
        except BadInput as error:
            objections.append(str(error))
    raise ModelFault(f"its reply was refused: {objections[-1]}")


async def for_each[T](
    things: Iterable[tuple[str, T]], work: Callable[[T], Awaitable[None]], concurrency: int, say: Say
) -> int:
    """Each thing comes with its place. Returns how many the model failed on."""
    waiting, failed, in_a_row = iter(things), 0, 0

    async def worker() -> None:
        nonlocal failed, in_a_row
        for place, thing in waiting:
            try:
                await work(thing)
                in_a_row = 0
            except (ModelFault, Unjudged, SandboxFault) as fault:
                say(f"{place}: failed: {fault}")
                failed, in_a_row = failed + 1, in_a_row + 1
                if in_a_row >= max(MOST_FAULTS, concurrency):
                    raise Failure(f"the model failed {in_a_row} times running: {fault}") from fault

    workers = [asyncio.create_task(worker()) for _ in range(concurrency)]
    try:
        await asyncio.gather(*workers)
    finally:
        for task in workers:
            task.cancel()
    return failed
