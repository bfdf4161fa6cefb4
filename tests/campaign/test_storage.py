"""The ledger in a folder, and in a local S3 server."""

import time
import uuid

import pytest
from moto.server import ThreadedMotoServer

from campaign import lock
from campaign.ledger import Ledger
from campaign.summaries import Result, Summary
from tests.records import rollout
from trees.errors import BadInput, Failure
from trees.storage import fetched, filling


@pytest.fixture(scope="module")
def s3():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
        for name, value in {"ACCESS_KEY_ID": "a", "SECRET_ACCESS_KEY": "b", "EC2_METADATA_DISABLED": "true"}.items():
            patch.setenv(f"AWS_{name}", value)
        Ledger.at("s3://runs").folder.fs.mkdir("runs")
        yield
    server.stop()


@pytest.fixture(params=["folder", "s3"])
def ledger(request, tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.2)
    monkeypatch.setattr(lock, "LEASE_SECONDS", 2)
    monkeypatch.setattr("trees.storage.CACHE", tmp_path / "cache")
    if request.param == "s3":
        request.getfixturevalue("s3")
    return Ledger.at(f"s3://runs/{uuid.uuid4().hex}" if request.param == "s3" else str(tmp_path / "run"))


def save(ledger, step, commit=True):
    with filling(begun := ledger.checkpoints.begin(step)) as folder:
        (folder / "state").mkdir(parents=True)
        (folder / "state" / f"{commit}").write_text(str(step))
    if commit:
        ledger.checkpoints.commit(begun, step)


def test_a_checkpoint_that_was_cut_short_is_never_seen_and_leaves_nothing(ledger):
    save(ledger, 1)
    save(ledger, 2, commit=False)
    assert ledger.checkpoints.steps() == [1]
    save(ledger, 2)
    assert [path.read_text() for path in fetched(ledger.checkpoints.path(2)).glob("state/*")] == ["2"]
    assert len(list(ledger.checkpoints.folder.iterdir())) == 2


def test_pruning_keeps_the_best_checkpoint_the_evaluations_and_every_batch_that_a_resume_needs(ledger):
    for step in range(1, 14):
        for split in ("train", "eval"):
            ledger.write_rollout(rollout(1, name=f"{split}-{step}-0-0"))
    for step, reward in {2: 0.5, 4: 0.9, 6: 0.1, 8: 0.2, 11: 0.3}.items():
        save(ledger, step)
        ledger.prune(keep_checkpoints=2, keep_rollouts=0)
        ledger.write_evaluation(Result.of(step, [Summary.of(rollout(reward))]))
    assert (ledger.checkpoints.steps(), ledger.best_step()) == ([4, 8, 11], 4)
    assert ledger.rollout_ids("train") == [f"train-{step}-0-0" for step in range(9, 14)]
    assert len(ledger.rollout_ids("eval")) == 13 and ledger.rollout_ids("train", 1) == []


def test_one_writer_at_a_time(ledger):
    other = Ledger(ledger.folder)
    with ledger.lock.held():
        ledger.lock.write_live({"waiting_for": "x"})
        assert other.lock.live() == {"waiting_for": "x"}
        with pytest.raises(BadInput, match="another arborl is running"), other.lock.held():
            pass
    assert other.lock.live() is None
    with other.lock.held():
        other.lock.check()


@pytest.mark.parametrize("ledger", ["s3"], indirect=True)
def test_a_dead_writers_lease_is_taken_over_and_a_writer_that_lost_it_stops(ledger):
    (ledger.folder / "lock").write_text('{"owner": "dead", "time": 9e99}')
    with ledger.lock.held():
        for _ in range(20):
            (ledger.folder / "lock").write_text('{"owner": "newer"}')
            time.sleep(0.05)
        with pytest.raises(Failure, match="has taken"):
            ledger.lock.check()


def test_a_missing_bucket_is_named(s3):
    with pytest.raises((BadInput, Failure), match="s3://nowhere/run"), Ledger.at("s3://nowhere/run").lock.held():
        pass
