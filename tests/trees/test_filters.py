from tests.records import add_call
from trees.filters import filter_calls, retried_too_often


def reasons(*specs, train="main"):
    """Each spec is a call's parent, system prompt and tools."""
    calls = []
    for i, (parent, system, tools) in enumerate(specs):
        add_call(calls, [1, 100 + i], [2], parent, system, tools)
    return [call.dropped for call in filter_calls(calls, train)]


def test_the_worked_example_has_one_dead_retry():
    calls = add_call([], [1, 2], [3])
    add_call(calls, [1, 2, 3, 4], [5], parent=0)
    add_call(calls, [1, 2, 3, 4], [6, 7], parent=0)
    add_call(calls, [1, 2, 3, 4, 6, 7, 8], [9], parent=2)
    trained = [token for call in filter_calls(calls, "main") if not call.dropped for token in call.output_ids]
    assert trained == [3, 6, 7, 9]


def test_the_later_of_two_equal_paths_wins_even_at_the_first_call():
    calls = add_call(add_call([], [1, 2], [3]), [1, 2], [4])
    assert [call.dropped for call in filter_calls(calls, "main")] == ["dead_retry", None]


def test_the_main_line_trains_alone_among_titles_and_sub_agents():
    main, sub = ("main", "bash"), ("sub", "read")
    specs = [(None, *main), (None, "title", ""), (None, *sub), (None, *sub), (2, *sub), (3, *sub), (0, *main)]
    assert reasons(*specs) == [None, *["side_call"] * 5, None]
    assert reasons(*specs, train="all") == [None] * 7


def test_a_title_call_may_come_first():
    assert reasons((None, "title", ""), (None, "main", "bash")) == ["side_call", None]
    assert reasons((None, "title", ""), (None, "main", ""), (1, "main", "")) == ["side_call", None, None]


def test_compaction_starts_a_segment_and_its_summary_does_not_train():
    main = ("main", "bash")
    specs = [(None, *main), (0, *main), (1, "summarise", ""), (None, *main), (3, *main), (3, *main)]
    assert reasons(*specs) == [None, None, "side_call", None, "dead_retry", None]


def test_a_system_prompt_that_changes_at_every_call_is_one_main_line():
    for tools in ("bash", ""):
        assert reasons((None, "9:00", tools), (0, "9:01", tools), (1, "9:02", tools)) == [None] * 3


def test_an_undelivered_reply_never_trains_or_displaces_a_delivered_one():
    calls = add_call(add_call([], [1], [2]), [1], [3], dropped="undelivered")
    for train in ("main", "all"):
        assert [call.dropped for call in filter_calls(calls, train)] == [None, "undelivered"]


def test_many_retries_lose_the_credit_but_keep_the_blame():
    calls = []
    for i in range(10):
        add_call(calls, [1], [i])
    assert retried_too_often(filter_calls(calls, "main"), advantage=1.0)
    assert not retried_too_often(filter_calls(calls, "main"), advantage=-1.0)
    assert not retried_too_often(filter_calls(calls[:9], "main"), advantage=1.0)
