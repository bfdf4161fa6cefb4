from collections import Counter

import pytest

from campaign.passes import pass_rates
from tests.campaign.test_inputs import CAMPAIGN, plan_of


def test_each_group_has_one_harness_drawn_by_weight(tmp_path):
    plan = plan_of(tmp_path, CAMPAIGN.replace("[shell]", "[{name: codex, weight: 3}, Claude-Code]"))
    groups = {(one.group, one.harness.name) for step in range(1, 50) for one in plan.training(step)}
    assert len(groups) == 49 * 32
    assert Counter(name for _, name in groups)["codex"] / len(groups) == pytest.approx(0.75, abs=0.03)


def test_a_presets_own_configuration_keeps_its_case_and_types(tmp_path):
    harness = "[{name: a, preset: openclaw, config: {tools: {toolSearch: false, n: 3}}}]"
    (found,) = plan_of(tmp_path, CAMPAIGN.replace("[shell]", harness)).harnesses
    assert (found.name, found.options.config) == ("a", '{"tools": {"toolSearch": false, "n": 3}}')


def test_pass_at_k_on_the_worked_example():
    rates = pass_rates([[1, 0, 0, 0], [1, 1, 0.5, 0], [0, 0, 0, 0]])
    assert {rate.k: rate.rate for rate in rates} == pytest.approx({1: 1 / 4, 2: (1 / 2 + 5 / 6) / 3, 4: 2 / 3})
    (wilson,) = pass_rates([[1]] * 8 + [[0]] * 2)
    assert (wilson.low, wilson.high) == pytest.approx((0.4902, 0.9433), abs=1e-4)


def test_files_of_one_name_give_their_tasks_different_ids(tmp_path):
    for folder in ("train", "test", "a/test"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "tasks.jsonl").write_text('{"prompt": "Go.", "verify": "true", "solution": "true"}')

    def ids(held_out, warm):
        paths = ["tasks=%s/train", f"eval_tasks=%s/{held_out}/tasks.jsonl", f"warm_start.tasks=%s/{warm}"]
        plan = plan_of(tmp_path, overrides=[path % tmp_path for path in paths])
        return [task.id for task in plan.all_tasks()]

    assert ids("test", "a") == ["tasks-1", "test-tasks-1", "a-test-tasks-1"]
    assert ids("test/../train", "train") == ["tasks-1"] * 3
