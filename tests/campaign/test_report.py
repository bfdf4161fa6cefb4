"""The report in real Chromium, with hostile text in every place that a run can put text."""

from dataclasses import replace

from campaign.ledger import Ledger, Run
from campaign.lineups import Lineup
from campaign.report import report_html
from campaign.report.tables import ITEMS, TASKS, TRIALS, item_table, rig_table
from campaign.summaries import Result, Summary, Update, time_spent
from learner.batch import Recipe, build_batch
from learner.report import UpdateReport
from tests.browser import open_page
from tests.records import add_call, rollout
from trees.filters import filter_calls
from trees.messages import Message
from trees.records import Mark, Step
from worlds.rigger import Rig, Trial

HOSTILE = "</script><img src=x onerror='window.broken=1'><script>window.broken=1</script><!--<script> %s"


def lineup(step, task=HOSTILE):
    """The task was too hard as it came, one candidate was thrown out, and the next is on target."""
    tried = [("", [0, 0], "too hard"), ("[]", [], HOSTILE), (HOSTILE, [0, 1, 1, 0], "on target")]
    trials = [Trial(task=task, step=step, variant=v, rewards=r, verdict=why, diagnosis=HOSTILE) for v, r, why in tried]
    return Lineup(step=step, trials=trials, rigs={task: Rig(variant=HOSTILE)})


def write_run(folder, steps, rounds=0):
    ledger, settings = (
        Ledger(folder),
        {"model": HOSTILE, "algorithm": "grpo", "max_staleness": 2, "steps": 9, "eval_tasks": "x"},
    )
    ledger.write_run(Run(identity={}, evaluation_digest="", revision=None, settings=settings))
    calls = add_call(add_call(add_call([], [1], [2]), [1, 2, 3], [4], parent=0), [1, 2, 3], [5], parent=0)
    words = {"new_messages": (Message("tool", HOSTILE),), "reply": Message("assistant", HOSTILE)}
    calls = filter_calls([replace(call, **words) for call in calls], "main")
    calls = [replace(calls[0], withheld="blocked"), *calls[1:]]
    texts = dict.fromkeys(("task", "harness", "detail", "harness_output", "variant"), HOSTILE)
    for step in range(1, rounds + 1):
        ledger.write_lineup(lineup(step))
        ledger.write_rollout(replace(rollout(1, calls, name=f"rig-{step}-0-0"), split="rig", step=step, **texts))
    for step in range(1, steps + 1):
        ledger.write_lineup(lineup(step))
        group = [rollout(n / 2, calls, name=f"train-{step}-0-{n}", verifier_output=f"{HOSTILE} {n}") for n in range(3)]
        marks = [(Mark(0, HOSTILE, 1, 0, 0 if n < step else None),) for n in range(3)]
        judged = {"completion": 1, "steps": (Step(0, "", process=1),)}
        group = [replace(one, marks=own, **judged) for one, own in zip(group, marks, strict=True)]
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
            "trained withheld",
            "dropped",
            "trained",
        ]
        assert (
            "not trained: dead retry" in best.inner_text()
            and "dead_retry" in page.locator("figure").nth(4).inner_text()
        )
        assert f"{HOSTILE}, held out" in page.locator("figure").first.inner_text()
        assert page.locator(".signal svg").count() == 7
        assert page.locator(".items td").all_inner_texts() == [f"{HOSTILE} / 1 / {HOSTILE}", "9", "33%", "100%"]
        assert best.locator(".variant pre").text_content() == HOSTILE
        assert "a contract blocked it" in best.locator(".reply.withheld").inner_text()
        assert "1 of 1 tasks have a variant" in page.locator(".rigger").inner_text()
        assert not page.errors and not page.locator("img").count() and not page.evaluate("window.broken")


def test_a_run_with_no_updates_has_a_report(tmp_path):
    with open_page(write_run(tmp_path, 0)) as page:
        assert "No rollouts yet" in page.locator("main").inner_text() and not page.errors


def test_the_folder_of_a_search_shows_each_tasks_variants_and_its_rounds(tmp_path):
    with open_page(write_run(tmp_path, 0, rounds=2)) as page:
        assert [row.locator("td").all_inner_texts() for row in page.locator(".task tbody tr").all()[3:]] == [
            ["2", "as it came", "0%", "too hard", HOSTILE],
            ["2", "variant 1", "not run", HOSTILE, HOSTILE],
            ["2", "variant 2", "50%", "on target", HOSTILE],
        ]
        assert page.locator(".task details[open]").inner_text() == f"variant 2, in use\n{HOSTILE}"
        page.get_by_role("button", name="round 1").click()
        assert "rig-1-0-0" in page.locator("article").inner_text() and "Sampler gap" not in page.inner_text("main")
        assert not page.errors and not page.locator("img").count() and not page.evaluate("window.broken")


def test_the_tables_are_bounded_and_keep_what_matters_most():
    many = {f"k{n}": (1, 2) for n in range(5000)}
    results = [Result.model_construct(items=many | {"often": (step, 9)}) for step in range(6)]
    table = item_table(results)
    assert table["rows"][0] == {"item": "often", "rollouts": 54, "early": 1 / 18, "late": 9 / 18}
    assert (len(table["rows"]), table["more"]) == (ITEMS, 5001 - ITEMS)
    untouched = [Lineup(step=1, trials=[Trial(task=f"t{n}", step=1, variant="", rewards=[1]) for n in range(5000)])]
    table = rig_table([*untouched, *map(lineup, range(2, 52))], len)
    first = table["tasks"][0]
    assert (len(table["tasks"]), first["task"], len(first["trials"]), first["earlier"]) == (TASKS, HOSTILE, TRIALS, 110)
