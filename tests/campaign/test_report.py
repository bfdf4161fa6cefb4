"""The report in real Chromium, with hostile text in every place that a run can put text."""

from dataclasses import replace

from campaign.ledger import Ledger, Run
from campaign.report import report_html
from campaign.summaries import Result, Summary, Update, time_spent
from learner.batch import Recipe, build_batch
from learner.report import UpdateReport
from tests.browser import open_page
from tests.records import add_call, rollout
from trees.filters import filter_calls
from trees.messages import Message

HOSTILE = "</script><img src=x onerror='window.broken=1'><script>window.broken=1</script><!--<script> %s"


def write_run(folder, steps):
    ledger, settings = (
        Ledger(folder),
        {"model": HOSTILE, "algorithm": "grpo", "max_staleness": 2, "steps": 9, "eval_tasks": "x"},
    )
    ledger.write_run(Run(identity={}, evaluation_digest="", revision=None, settings=settings))
    calls = add_call(add_call(add_call([], [1], [2]), [1, 2, 3], [4], parent=0), [1, 2, 3], [5], parent=0)
    words = {"new_messages": (Message("tool", HOSTILE),), "reply": Message("assistant", HOSTILE)}
    calls = filter_calls([replace(call, **words) for call in calls], "main")
    for step in range(1, steps + 1):
        texts = dict.fromkeys(("task", "harness", "detail", "harness_output"), HOSTILE)
        group = [rollout(n / 2, calls, name=f"train-{step}-0-{n}", verifier_output=f"{HOSTILE} {n}") for n in range(3)]
        summaries = [Summary.of(replace(one, **texts)) for one in group]
        for one in group:
            ledger.write_rollout(replace(one, step=step, **texts))
        figures = {
            "counts": build_batch(group, step, Recipe())[1],
            "learner": UpdateReport(1, 1, 0.01),
            "learning_rate": 0,
        }
        times = {"seconds": 2, "waits": {"rollouts": 1, "learner": 1}, "spent": time_spent(summaries)}
        ledger.write_update(
            Update(**dict(Result.of(step, summaries)), rollouts=[one.id for one in group], **figures, **times)
        )
        ledger.write_evaluation(Result.of(step, summaries))
    (folder / "report.html").write_text(report_html(ledger))
    return (folder / "report.html").as_uri()


def test_siblings_are_browsed_side_by_side_and_hostile_text_stays_text(tmp_path):
    with open_page(write_run(tmp_path, 3)) as page:
        page.get_by_role("button", name="update 2").click()
        best, worst = page.locator("article").all()
        assert (best.locator(".verifier").inner_text(), worst.locator(".verifier").inner_text()) == (
            f"{HOSTILE} 2",
            f"{HOSTILE} 0",
        )
        worst.get_by_role("button", name="0.5").click()
        assert "train-2-0-1" in worst.inner_text() and worst.locator(".reply pre").first.inner_text() == HOSTILE
        assert [node.get_attribute("class") for node in best.locator(".tree g").all()] == [
            "trained",
            "dropped",
            "trained",
        ]
        assert (
            "not trained: dead retry" in best.inner_text()
            and "dead_retry" in page.locator("figure").nth(4).inner_text()
        )
        assert f"{HOSTILE}, held out" in page.locator("figure").first.inner_text()
        assert not page.errors and not page.locator("img").count() and not page.evaluate("window.broken")


def test_a_run_with_no_updates_has_a_report(tmp_path):
    with open_page(write_run(tmp_path, 0)) as page:
        assert "No rollouts yet" in page.locator("main").inner_text() and not page.errors
