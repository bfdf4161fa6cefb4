"""The sub-commands of `arborl skills`. `compare` starts actors, so it is added in launch.py."""

from pathlib import Path
from typing import Annotated

import typer

from campaign.labelling.commands import CONCURRENCY, Concurrency, KeyName, Model, Url, say, show

app = typer.Typer(help="Notes from rollouts, for the prompts of a model that cannot be trained.", no_args_is_help=True)


@app.command()
def extract(
    run_dir: Annotated[str, typer.Argument(metavar="RUN_DIR")],
    model: Model,
    bank: Annotated[Path, typer.Argument(metavar="[BANK.jsonl]")] = Path("skills.jsonl"),
    url: Url = None,
    api_key_env: KeyName = None,
    from_eval: Annotated[bool, typer.Option("--from-eval", help="Read the rollouts of evaluations too.")] = False,
    concurrency: Concurrency = CONCURRENCY,
) -> None:
    """A model writes up to three notes from each task's shortest success and longest failure. It resumes."""
    import asyncio

    from campaign.labelling.asking import model_named
    from campaign.ledger import Ledger
    from campaign.skills import extraction

    author = model_named(model, url, api_key_env, concurrency)
    show(asyncio.run(extraction.extract(Ledger.at(run_dir), bank, author, model, from_eval, concurrency, say)))
