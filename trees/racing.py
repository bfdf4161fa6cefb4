"""Run jobs side by side until one ends. The others are cancelled, and its error is raised."""

import asyncio
from collections.abc import Coroutine
from typing import Any


async def until_first_ends(*jobs: Coroutine[Any, Any, Any]) -> None:
    tasks = list(map(asyncio.create_task, jobs))
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    error = next(task for task in tasks if task in done).exception()
    while isinstance(error, BaseExceptionGroup):  # many rollouts fail for one reason
        error = error.exceptions[0]
    if error:
        raise error
