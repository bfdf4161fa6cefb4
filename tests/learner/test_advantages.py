"""The worked examples of CM2 and GiGPO."""

from dataclasses import replace

import pytest

from grading.checklist import Item, marks_of
from learner.batch import Recipe, build_batch
from learner.checklists import checklist_advantages
from learner.gigpo import Gigpo, gigpo_advantages
from tests.records import add_call, rollout
from trees.marks import checklist_reward
from trees.records import Mark, Step

ITEMS = Item("a", "", 0.5), Item("b", "", 0.3, ("a",)), Item("c", "", 0.2)


def calls_of(count):
    calls = []
    for i in range(count):
        add_call(calls, [1] * (2 * i + 1), [1], i - 1 if i else None)
    return calls


def marked(steps, *firsts, **fields):
    holds = {item.id: first - 1 for item, first in zip(ITEMS, firsts, strict=True) if first}
    marks = tuple(marks_of(0, ITEMS, range(steps), holds))
    return rollout(checklist_reward(marks), calls_of(steps), marks=marks, **fields)


def assert_close(found, expected):
    assert [own.tolist() for own in found] == [pytest.approx(own, abs=1e-5) for own in expected]


GROUP = [marked(2, 1, 2, 2), marked(3, 2, None, 3), marked(1, None, 1, 1), marked(1, 1, 1, None)]


def test_an_item_pays_only_if_it_comes_true_after_its_prerequisites():
    assert [one.reward for one in GROUP] == [1.0, 0.7, 0.2, 0.5]
    assert_close(checklist_advantages(GROUP, "rollout", 1), [[0.4] * 2, [0.1] * 3, [-0.4], [-0.1]])
    assert_close(checklist_advantages(GROUP, "step", 1), [[0.25, 0.55], [0.25, 0.25, -0.05], [-0.464286], [-0.035714]])


def test_turns_are_compared_among_those_that_reached_them_and_stopping_never_pays():
    def dialogue(*rewards):
        calls = [replace(call, turn=i) for i, call in enumerate(calls_of(len(rewards)))]
        marks = [Mark(1, "x", 1.0, None, None)] * (2 - len(rewards))
        for turn, reward in enumerate(rewards):
            marks += [Mark(turn, "x", reward, turn, turn), Mark(turn, "y", 1 - reward, turn, None)]
        return rollout(checklist_reward(marks), calls, marks=tuple(marks))

    group = [dialogue(1, 0.6), dialogue(0.8, 1), dialogue(0.3)]
    assert [one.reward for one in group] == pytest.approx([0.8, 0.9, 0.15])
    assert_close(checklist_advantages(group, "turn", 1), [[0.3, -0.2], [0.1, 0.2], [-0.4]])


def test_a_fault_stays_out_and_a_verifier_keeps_its_share():
    group = [replace(one, completion=float(i == 0)) for i, one in enumerate(GROUP)] + [rollout(None, calls_of(1))]
    found = checklist_advantages(group, "step", 0.5)
    assert_close([found[0], found[-1]], [[0.125 + 0.375, 0.275 + 0.375], [0]])


def test_each_call_brings_its_own_advantage_to_the_pack():
    (batch,), counts = build_batch(GROUP, 1, Recipe(checklist_level="step"))
    (pack,) = batch.packs
    expected = [0.25, 0.55, 0.25, 0.25, -0.05, -0.464286, -0.035714]
    assert pack.advantages[pack.order.argsort()].tolist() == pytest.approx(expected, abs=1e-5)
    assert counts.flat_groups == 0 and build_batch([GROUP[1]] * 3, 1, Recipe())[1].flat_groups == 1


def episode(anchors, outcome, process=(), invalid=()):
    scores = [*process, *[None] * len(anchors)]
    steps = tuple(Step(i, anchor, i in invalid, scores[i]) for i, anchor in enumerate(anchors))
    return rollout(outcome, calls_of(len(steps)), steps=steps)


def test_gigpo_adds_the_advantage_among_steps_from_the_same_state():
    found = gigpo_advantages([episode("AB", 1), episode("ACAB", 1), episode("ABD", 0)], Gigpo(gamma=0.5))
    expected = [[0.552083, 0.666667], [0.177083, 0.333333, 0.552083, 0.666667], [-0.947917, -1.333333, -0.666667]]
    assert_close(found, expected)


def test_judged_steps_share_one_unit_of_reward():
    found = gigpo_advantages([episode("ABC", 1, [1, 1]), episode("ABBC", 0, [1, 0, 1])], Gigpo())
    assert_close(found, [[1.288333, 1.416667, 1.166667], [-1.288333, -1.05, -1.033333, -1.166667]])


def test_an_invalid_action_costs_and_anchors_may_be_merely_alike():
    group = [episode(["00ff"], 0, invalid=[0]), episode(["01ff"], 0), rollout(None, calls_of(1))]
    assert_close(gigpo_advantages(group, Gigpo()), [[-0.05], [0.05], [0]])
    assert_close(gigpo_advantages(group, Gigpo(similarity=0.9)), [[-0.1], [0.1], [0]])
    assert_close(gigpo_advantages(group, Gigpo(normalize=True)), [[-0.707097], [0.707097], [0]])
