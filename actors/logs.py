"""Logs, through structlog."""

import logging
from pathlib import Path

import structlog

from trees.storage import is_remote


def open_log(run_dir: Path, name: str, to_console: bool) -> structlog.stdlib.BoundLogger:
    """Lines go to the run's folder if it is one, and for an actor to the console, where Ray's dashboard shows them."""
    logger = logging.Logger(name)
    logger.addHandler(logging.StreamHandler() if to_console else logging.NullHandler())
    if not is_remote(run_dir) and run_dir.is_dir():
        (run_dir / "logs").mkdir(exist_ok=True)
        logger.addHandler(logging.FileHandler(run_dir / "logs" / f"{name}.log"))
    stages = structlog.processors
    line = stages.LogfmtRenderer(key_order=["timestamp", "level", "event"])
    return structlog.wrap_logger(
        logger, [stages.TimeStamper("iso"), stages.add_log_level, stages.format_exc_info, line]
    )
