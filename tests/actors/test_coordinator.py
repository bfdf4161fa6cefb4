"""The coordinator's loop and the real ledger, with a stand-in for the actors whose timing is random."""

import asyncio
import random
import shutil
from collections import Counter
from contextlib import suppress
from functools import cache

import pytest

from actors.coordinator import MOST_LOSSES, Coordinator
from campaign.export import settled
from campaign.ledger import Ledger
from campaign.plan import Plan
from campaign.progress import Progress
from campaign.settings import Campaign
from campaign.summaries import Summary
from campaign.tasks.task import Task
from grading.verifier import Verifier
from learner.batch import Recipe, build_batch
from learner.report import UpdateReport
from tests.episodes import preset
from tests.records import add_call
from trees.errors import Failure, Lost
from trees.records import Rollout


class Killed(Exception):
    pass


class Team:
    """Its weights are the list of every rollout trained so far, and odd tasks take 20 times longer."""

    def __init__(self, ledger, seed=0, steps_to_live=None, reward=None):
        self.ledger, self.draws, self.steps_to_live = ledger, random.Random(seed), steps_to_live
        self.reward = reward or (lambda _: self.draws.random())
        self.version, self.weights, self.served, self.ran = 0, [], [], []
        self.learning = self.overlapped = False
        self.losses_left = 0 if steps_to_live is None else MOST_LOSSES  # one more could rightly end the run

    @cache  # noqa: B019
    def size_of(self, step):
        return len((update := self.ledger.update(step)).rollouts + update.replayed)

    async def pause(self, length=1):
        for _ in range(self.draws.randint(1, 4) * length):
            await asyncio.sleep(0)
        if self.steps_to_live is not None:
            self.steps_to_live -= 1
            if self.steps_to_live < 0:
                raise Killed

    async def start(self, checkpoint, version):
        self.weights = (self.ledger.checkpoints.path(checkpoint) / "weights").read_text().split() if checkpoint else []
        return checkpoint

    async def watch(self):
        await asyncio.Event().wait()

    async def roll_out(self, job):
        calls, reward = [], self.reward(job)
        for _ in range(2):
            assert len(self.served) == sum(map(self.size_of, range(1, self.version + 1)))
            add_call(calls, [1], [2], version=self.version, dropped="fault" if reward is None else None)
            self.overlapped |= self.learning and job.split == "train"
            await self.pause(20 if int(job.task.id) % 2 else 1)
        outcome = "fault" if reward is None else "completed"
        rollout = Rollout(job.id, job.task.id, "shell", job.group, job.split, job.step, outcome, reward, tuple(calls))
        self.ledger.write_rollout(rollout)
        self.ran.append(job.id)
        return Summary.of(rollout)

    def prefetch(self, assignments):
        pass

    async def learn(self, step, ids, learning_rate):
        self.learning = True
        await self.pause(20)
        self.learning, self.weights = False, [*self.weights, *ids]
        if self.losses_left and self.draws.random() < 0.3:
            self.losses_left -= 1
            raise Lost("the learner died")
        return build_batch(map(self.ledger.rollout, ids), step, Recipe())[1], UpdateReport()

    async def publish(self, version, changed):
        await self.pause()
        self.version, self.served = version, self.weights

    async def check_agreement(self, version):
        assert version == self.version

    async def snapshot(self):
        self.snapshotted = self.weights

    async def save(self, folder):
        folder.mkdir(parents=True)
        await self.pause()
        (folder / "weights").write_text(" ".join(self.snapshotted))


async def train(team, **settings):
    defaults = {"steps": 6, "tasks_per_step": 2, "group_size": 2, "eval_every": 2, "sandbox": {"slots": 9}}
    settings = Campaign(run_dir=team.ledger.folder, model="m", harnesses=["shell"], **defaults | settings)
    tasks = [Task(str(i), "Same text.", {}, Verifier("verify", "true", {})) for i in range(12)]
    await Coordinator(Plan(settings, "m", [preset("shell")], tasks, tasks[:2]), team.ledger, team, Progress(6)).train()


@pytest.mark.parametrize("seed", range(12))
async def test_however_often_it_is_killed_each_task_trains_once_within_the_staleness_bound(tmp_path, seed):
    ledger, draws, ran, staleness = Ledger(tmp_path), random.Random(seed), [], seed % 3
    for _ in range(200):
        team = Team(ledger, draws.random(), steps_to_live=draws.randint(1, 40))
        with suppress(Killed):
            await train(team, max_staleness=staleness, learner={"checkpoint_minutes": draws.choice([0, 10])})
        ran += team.ran
        if team.steps_to_live >= 0:
            break
    trained = [ledger.rollout(name) for name in (ledger.checkpoints.path(6) / "weights").read_text().split()]
    assert Counter(rollout.task for rollout in trained) == {str(i): 2 for i in range(12)}
    assert sorted(ran) == sorted(ledger.rollout_ids())
    assert list(ledger.evaluations()) == [0, 2, 4, 6]
    for rollout in map(ledger.rollout, ran):
        versions = {int(call.versions[0]) for call in rollout.calls}
        if rollout.split == "eval":
            assert versions == {rollout.step}
        else:
            assert rollout.step - 1 - staleness <= min(versions) and max(versions) < rollout.step


@pytest.mark.parametrize(("staleness", "overlapped"), [(0, False), (2, True)])
async def test_rollouts_run_during_an_update_if_staleness_allows(tmp_path, staleness, overlapped):
    team = Team(Ledger(tmp_path))
    await train(team, max_staleness=staleness, eval_every=None)
    assert team.overlapped == overlapped


async def test_nothing_piles_up_while_the_learner_is_paused(tmp_path):
    team = Team(Ledger(tmp_path))
    team.learn = lambda *_: asyncio.Event().wait()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(train(team, steps=1000, max_staleness=2), 2)
    assert len(team.ledger.rollout_ids("train")) == 3 * 2 * 2


async def test_a_fault_is_tried_twice_more_and_then_its_group_trains_without_it(tmp_path):
    def reward(job):
        return None if job.id.startswith("train-1-0-0") or job.id == "train-1-0-1" else 1.0

    team = Team(Ledger(tmp_path), reward=reward)
    await train(team, steps=1)
    retried = [name for name in team.ledger.rollout_ids() if "retry" in name]
    assert retried == ["train-1-0-0-retry1", "train-1-0-0-retry2", "train-1-0-1-retry1"]
    assert team.ledger.update(1).total.outcomes == {"fault": 1, "completed": 3}


async def test_nothing_but_faults_stops_the_run_and_loses_no_update(tmp_path):
    ledger = Ledger(tmp_path)
    with pytest.RaisesGroup(pytest.RaisesExc(Failure, match="every rollout of update 1 was a fault")):
        await train(Team(ledger, reward=lambda job: 1.0 if job.split == "eval" else None))
    await train(Team(ledger))
    assert ledger.update(1).total.outcomes == {"completed": 4}


def crashing(ledger, split):
    """Its harness never calls the model in that split."""

    async def crash(job):
        if job.split != split:
            return await Team.roll_out(team, job)
        rollout = Rollout(job.id, job.task.id, "shell", job.group, job.split, job.step, "crashed", 0.0, ())
        ledger.write_rollout(rollout)
        return Summary.of(rollout)

    (team := Team(ledger)).roll_out = crash
    return team


async def test_an_evaluation_that_never_called_the_model_is_not_kept(tmp_path):
    ledger = Ledger(tmp_path)
    with pytest.RaisesGroup(pytest.RaisesExc(Failure, match="evaluation crashed before it called the model")):
        await train(crashing(ledger, "eval"), steps=1)
    assert not ledger.evaluations()
    await train(Team(ledger, reward=lambda _: 1.0), steps=1)
    assert ledger.evaluations()[0].total.reward == 1


async def test_only_a_load_after_a_loss_counts_as_recovery(tmp_path):
    async def learn(step, *rest):
        if step == 2 and losses:
            raise losses.pop()
        return await Team.learn(team, step, *rest)

    team, losses = Team(Ledger(tmp_path)), [Lost("the learner died")]
    team.learn = learn
    await train(team, steps=3)
    assert ["recovery" in team.ledger.update(step).waits for step in (1, 2, 3)] == [False, True, False]


async def test_a_learner_that_keeps_dying_stops_the_run_unless_updates_are_made_in_between(tmp_path):
    async def learn(step, *rest):
        if losses[step]:
            losses[step] -= 1
            raise Lost("the learner died")
        return await Team.learn(team, step, *rest)

    team, losses = Team(Ledger(tmp_path)), {1: MOST_LOSSES, 2: MOST_LOSSES, 3: MOST_LOSSES + 1}
    team.learn = learn
    with pytest.RaisesGroup(pytest.RaisesExc(Failure, match="21 times with no update")):
        await train(team, steps=3)
    assert team.ledger.step() == 2


async def test_rollouts_that_crashed_before_any_call_run_again_on_a_resume_and_only_the_new_ones_train(tmp_path):
    broken = crashing(ledger := Ledger(tmp_path), "train")
    for _ in range(2):
        with pytest.RaisesGroup(pytest.RaisesExc(Failure, match="no rollout of update 1 called the model")):
            await train(broken, steps=1)
    await train(Team(ledger), steps=1)
    taken = [rollout.id for rollout, step in settled(ledger, ledger.rollout_ids("train")) if step]
    assert taken == ledger.update(1).rollouts == [f"train-1-{g}-{n}-retry2" for g in (0, 1) for n in (0, 1)]
    shutil.rmtree(ledger.checkpoints.folder)
    await train(replaying := Team(ledger), steps=1)
    assert replaying.weights == taken and not replaying.ran


async def test_all_zero_rewards_are_said_plainly(tmp_path, capsys):
    await train(Team(Ledger(tmp_path), reward=lambda _: 0.0))
    assert capsys.readouterr().out.count("Nothing to learn: within each group, every reward was the same") == 6
