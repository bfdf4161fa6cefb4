"""The command line. Each command imports what it needs as it runs, so that `--help` answers at once."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from campaign.labelling.commands import app as checklist
from campaign.skills.commands import app as skills
from trees.errors import BadInput, Failure

if TYPE_CHECKING:
    from campaign.plan import Plan, Purpose

app = typer.Typer(
    help="Reinforcement learning for language-model agents, inside their own harnesses.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(checklist, name="checklist")
app.add_typer(skills, name="skills")

INTERRUPTED = 130  # what typer makes of Ctrl-C

CampaignPath = Annotated[Path, typer.Argument(metavar="CAMPAIGN.yaml")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[key=value ...]", help="Settings that replace the file's.")
]
RunDir = Annotated[str, typer.Argument(metavar="RUN_DIR")]


@app.command()
def train(
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[CAMPAIGN.yaml] [key=value ...]")] = None,
) -> None:
    """Start or resume a campaign. With no file, the built-in demo."""
    from actors.job import run_campaign
    from campaign.demo import RUN_DIR, write_demo
    from campaign.status import closing_text

    overrides = list(arguments or [])
    is_demo = not overrides or ("=" in overrides[0] and not Path(overrides[0]).is_file())
    path = write_demo(overrides) if is_demo else Path(overrides.pop(0))
    plan = _plan(path, [f"run_dir={RUN_DIR}"] * is_demo + overrides, "train")
    run_campaign(plan)
    print(closing_text(plan.settings.run_dir, arguments or []))
    if is_demo:
        print(f"To train on your own tasks, start from a copy of {path.parent}.")


@app.command("eval")
def evaluate(campaign: CampaignPath, overrides: Overrides = None) -> None:
    """Score `model` on `eval_tasks`, into `run_dir`. Nothing is trained."""
    from actors.job import run_campaign

    run_campaign(_plan(campaign, overrides, "eval"))


@app.command()
def rig(campaign: CampaignPath, overrides: Overrides = None) -> None:
    """Find variants of the tasks that `model` solves about half the time. Nothing is trained."""
    from actors.job import run_campaign

    run_campaign(_plan(campaign, overrides, "rig"))


@skills.command()
def compare(campaign: CampaignPath, overrides: Overrides = None) -> None:
    """Score `model` on `eval_tasks` without the notes in `skills`, and with them."""
    from actors.job import run_campaign
    from campaign.file import read_campaign
    from campaign.plan import read_plan
    from campaign.skills import comparison

    if not (file := read_campaign(campaign, overrides or [])).settings.skills:
        raise file.error(("skills",), "this is required: a bank, as `arborl skills extract` writes it")
    print(comparison.compare(read_plan(file, "eval"), run_campaign))


@app.command()
def check(
    campaign: CampaignPath,
    overrides: Overrides = None,
    sample: Annotated[int | None, typer.Option(min=1, help="Try this many tasks, and not all.")] = None,
) -> None:
    """Try the file, tasks, sandbox, model and harnesses before a long run."""
    import asyncio

    from campaign import check as checking
    from campaign.progress import printable

    plan = _plan(campaign, overrides, "check")
    problems, needs_trial = asyncio.run(checking.check(plan, sample, lambda line: print(printable(line), flush=True)))
    if needs_trial and not problems:
        from actors.job import run_trial

        run_trial(plan)
    if problems:
        raise BadInput(f"{campaign}: {problems} {'problem' if problems == 1 else 'problems'}")


@app.command()
def serve(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub name, a folder, or a run's folder.")],
    port: Annotated[int, typer.Option(min=0, max=65535)] = 8000,
    api_key: Annotated[str | None, typer.Option(help="Refuse requests that lack this key.")] = None,
) -> None:
    """The proxy alone, on loopback, for any client."""
    import asyncio

    from campaign.models import fetch_model, find_model

    folder = fetch_model(find_model(model, Path.cwd()))
    from proxy import serve as serving

    asyncio.run(
        serving.serve(folder, port, api_key, lambda at: print(f"serving at http://127.0.0.1:{at}/v1", flush=True))
    )


@app.command()
def ground(
    benchmark: Annotated[str, typer.Argument(metavar="BENCHMARK")],
    annotations: Annotated[str, typer.Argument(metavar="ANNOTATIONS", help="A file, or a folder of them.")],
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[key=value ...]", help="model, url, ...")] = None,
) -> None:
    """Score `model` on a GUI grounding benchmark. With no model, judge the file's own predictions."""
    from actors.grounding import run_benchmark
    from campaign.grounding.settings import read_settings
    from campaign.progress import printable

    settings = read_settings(benchmark, annotations, overrides or [])
    print(printable(run_benchmark(settings, lambda line: print(line, file=sys.stderr))))


@app.command()
def assistant(file: Annotated[Path, typer.Argument(metavar="ASSISTANT.yaml")], overrides: Overrides = None) -> None:
    """Offer a campaign's trained agent to a chat gateway, as an MCP server on loopback."""
    import asyncio
    import signal

    from assistant.serve import serve as serve_offer
    from assistant.settings import read_offer

    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))  # so that devices are given back
    asyncio.run(serve_offer(read_offer(file, overrides or []), lambda line: print(line, flush=True)))


@app.command()
def status(run_dir: RunDir, as_json: Annotated[bool, typer.Option("--json", help="One JSON object.")] = False) -> None:
    """Progress, rates, outcomes, and what the run is waiting for."""
    import json

    from campaign import status as statuses
    from campaign.ledger import Ledger

    print(json.dumps(statuses.status(Ledger.at(run_dir))) if as_json else statuses.status_text(Ledger.at(run_dir)))


@app.command()
def show(run_dir: RunDir, rollout: Annotated[str | None, typer.Argument(metavar="[ROLLOUT]")] = None) -> None:
    """A rollout's tree and transcript. With no id, the latest."""
    from campaign import show as showing
    from campaign.ledger import Ledger
    from campaign.progress import printable

    print(printable(showing.show(Ledger.at(run_dir), rollout)))


@app.command()
def report(
    run_dir: RunDir,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="By default, report.html in RUN_DIR.")] = None,
) -> None:
    """Curves, timings and rollouts, as one HTML file that works offline."""
    from campaign.ledger import Ledger
    from campaign.report import report_html
    from trees.storage import is_remote, write_whole

    ledger = Ledger.at(run_dir)
    path = output or (Path() if is_remote(ledger.folder) else ledger.folder) / "report.html"
    write_whole(path, report_html(ledger).encode())
    print(path)


@app.command()
def export(run_dir: RunDir) -> None:
    """Every rollout as JSON Lines, on standard output."""
    from campaign import export as exporting
    from campaign.ledger import Ledger

    sys.stdout.buffer.writelines(exporting.export(Ledger.at(run_dir)))


def _plan(campaign: Path, overrides: list[str] | None, purpose: "Purpose") -> "Plan":
    from campaign.file import read_campaign
    from campaign.plan import read_plan

    return read_plan(read_campaign(campaign, overrides or []), purpose)


def main() -> None:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app(prog_name="arborl")
    except SystemExit as ending:
        if ending.code != INTERRUPTED:
            raise
        sys.exit("arborl: interrupted. If this was a run, the same command resumes it")
    except (BadInput, Failure) as error:
        from campaign.progress import printable

        print(f"arborl: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, BadInput) else 1)


if __name__ == "__main__":
    main()
