"""Which station takes a rollout, and which calls Ray may make twice. No Ray is started."""

from unittest.mock import Mock

from actors import placement
from actors.messages import Handle
from actors.placement import Station, choose, wanted_nodes


def station(**fields):
    return Station("node", None, None, None, None, slots=4, **fields)


def test_a_sick_station_rests_and_then_proves_itself_on_one_rollout(monkeypatch):
    sick, sound = stations = [station(), station(busy=3)]
    for _ in range(3):
        assert choose(stations, None) is sick
        sick.ended(fault=True)
    assert choose(stations, None) is sound
    sound.busy = 4
    assert choose(stations, None) is None  # a wait is better than a fault
    monkeypatch.setattr(placement, "REST_SECONDS", 0)
    assert choose(stations, None) is sick
    sick.busy = 1
    assert choose(stations, None) is None
    sick.ended(fault=False)
    assert choose(stations, None) is sick


def test_when_every_station_faults_the_soundest_goes_on():
    stations = [station(), station(busy=2)]
    for one in [stations[0]] * 9 + [stations[1]] * 3:
        one.ended(fault=True)
    assert choose(stations, None) is stations[1] and choose(stations[:1], None) is stations[0]


def test_other_nodes_run_sandboxes_only_while_none_is_there_or_asked_for():
    nodes = {"head": {"CPU": 4}, "gpus": {"GPU": 8}}
    assert wanted_nodes(nodes, autoscaled=False) == ["head", "gpus"] and wanted_nodes(nodes, autoscaled=True) == []
    assert wanted_nodes(nodes | {"new": {"sandbox": 1}}, autoscaled=False) == ["new"]
    assert choose([station(wanted=False)], None) is None


def test_a_call_made_once_is_not_retried_even_after_its_handle_has_travelled(monkeypatch):
    handle = Handle("Engine", actor := Mock(), 1, retries=True)
    monkeypatch.setattr("ray.get_actor", lambda name: actor)
    find, arguments = handle.once.__reduce__()
    for one in (handle, handle.once, find(*arguments)):
        one.send("load")
    assert [call.kwargs["max_task_retries"] for call in actor.load.options.call_args_list] == [-1, 0, 0]
