"""What every actor has: the campaign, a log, and a call that ends only when the actor does."""

import asyncio
import logging
from pathlib import Path

import structlog

from campaign.setup import Setup


def open_log(run_dir: Path, name: str, to_console: bool) -> structlog.stdlib.BoundLogger:
    """Lines go to the run's folder, and for an actor to the console too, where Ray's dashboard shows them."""
    (run_dir / "logs").mkdir(exist_ok=True)
    logger = logging.Logger(name)
    logger.addHandler(logging.FileHandler(run_dir / "logs" / f"{name}.log"))
    if to_console:
        logger.addHandler(logging.StreamHandler())
    stages = structlog.processors
    line = stages.LogfmtRenderer(key_order=["timestamp", "level", "event"])
    return structlog.wrap_logger(
        logger, [stages.TimeStamper("iso"), stages.add_log_level, stages.format_exc_info, line]
    )


class Actor:
    """Slow or fallible work belongs in `start`, whose errors reach the coordinator as they are."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self.settings = setup, setup.settings
        self.log = open_log(setup.settings.run_dir, type(self).__name__, to_console=True)

    async def live(self) -> None:
        await asyncio.Event().wait()
