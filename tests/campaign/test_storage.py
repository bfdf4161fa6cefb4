"""The ledger in a folder, and in a local S3 server."""

import errno
import os
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from moto.server import ThreadedMotoServer

from campaign import lock, metrics
from campaign.ledger import Ledger
from campaign.summaries import Result, Summary
from tests.records import rollout
from trees.errors import BadInput, Failure
from trees.storage import fetched, filling, write_whole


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


in_s3 = pytest.mark.parametrize("ledger", ["s3"], indirect=True)


def fail_writes(ledger, monkeypatch, count, meanwhile=lambda write, path: None):
    kind, left = type(ledger.folder), iter(range(count))
    write = kind.write_bytes

    def failing(path, content):
        if next(left, None) is None:
            return write(path, content)
        meanwhile(write, path)
        raise ConnectionError("no route")

    monkeypatch.setattr(kind, "write_bytes", failing)


@in_s3
def test_many_that_fetch_at_once_each_get_the_whole_folder(ledger):
    for number in range(6):
        write_whole(ledger.folder / f"model/{number}", b"x")

    def fetch(number):
        time.sleep(0.02 * number)
        return len(list(fetched(ledger.folder / "model").iterdir()))

    assert list(ThreadPoolExecutor(8).map(fetch, range(8))) == [6] * 8


@in_s3
def test_what_a_killed_writer_staged_is_swept_but_not_what_a_live_one_has(ledger, tmp_path):
    (debris := tmp_path / "cache/staged/killed").mkdir(parents=True)
    with filling(ledger.folder / "a") as first, filling(ledger.folder / "b"):
        assert first.exists() and not debris.exists()


@in_s3
def test_a_record_outlasts_an_outage_but_never_replaces_a_newer_writers(ledger, monkeypatch):
    fail_writes(ledger, monkeypatch, 3)
    ledger.lock.write_live({})
    ledger.write_rollout(rollout(1, name="train-1-0-0"))
    assert ledger.rollout("train-1-0-0").reward == 1 and not (ledger.folder / "live.json").exists()
    fail_writes(ledger, monkeypatch, 1, meanwhile=lambda write, path: write(path, b"theirs"))
    with pytest.raises(Failure, match="another version"):
        write_whole(ledger.folder / "record", b"ours")
    fail_writes(ledger, monkeypatch, 99)
    monkeypatch.setattr("trees.storage.OUTAGE_SECONDS", 0.1)
    with pytest.raises(Failure, match="could not be written: no route"):
        write_whole(ledger.folder / "other", b"")


@in_s3
def test_tensorboards_files_stay_small_and_a_failed_upload_loses_nothing(ledger, monkeypatch):
    from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

    monkeypatch.setattr(metrics, "FILE_BYTES", 200)
    fail_writes(ledger, monkeypatch, 1)
    with metrics.TensorBoard(ledger.folder) as board:
        for step in range(12):
            board.add({"train/reward": step}, step)
            board._thread.submit(int).result()
    files = list(fetched(ledger.folder).iterdir())
    steps = [event.step for file in files for event in EventFileLoader(str(file)).Load() if event.summary.value]
    assert sorted(steps) == list(range(12)) and len(files) > 2


def test_a_missing_bucket_is_named(s3):
    with pytest.raises((BadInput, Failure), match="s3://nowhere/run"), Ledger.at("s3://nowhere/run").lock.held():
        pass


@pytest.mark.parametrize("call", ["listdir", "stat"])
def test_a_mount_that_fails_for_a_moment_is_not_taken_for_an_empty_run(tmp_path, monkeypatch, call):
    def stale(*_, **__):
        raise OSError(errno.ESTALE, "Stale file handle")

    ledger = Ledger(tmp_path)
    looks = {
        "listdir": [ledger.step, ledger.rollout_ids, ledger.evaluations, ledger.checkpoints.steps],
        "stat": [
            ledger.exists,
            ledger.lock.live,
            lambda: list(ledger.lineups()),
            lambda: ledger.find_rollout("train-1-0-0"),
        ],
    }
    for look in looks[call]:
        assert not look()
        with pytest.raises(Failure, match="could not be read: Stale file handle"), monkeypatch.context() as patch:
            patch.setattr(os, call, stale)
            look()
