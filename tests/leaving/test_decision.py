"""Who leaves, in what order, and whose turn it is. No process and no clock."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from oakum import _native

NOW, PATIENCE = 1000.0, 30.0
ids = itertools.count(1)


def entry(name, size, role="program", state="present", quiet=60.0, **fields):
    made = _native.Entry()
    made.id = made.group = next(ids)
    made.name, made.on_card, made.card, made.has_idle = name, size, "GPU-0", True
    made.role, made.state = _native.Role[role], _native.Whereabouts[state]
    made.updated, made.quiet_since, made.since = NOW, NOW - quiet, NOW - 100
    for field, value in fields.items():
        setattr(made, field, value)
    return made


def claim(size, role="allocation", state="waiting", age=0.0, **fields):
    return entry("claim", size, role, state, since=NOW - age, **fields)


def decide(wanted, free, *entries):
    verdict, leaving = _native.decide(wanted, free, list(entries), NOW, PATIENCE)
    return [each.name for each in leaving] or verdict


def test_the_longest_quiet_leave_and_only_as_many_as_are_needed():
    old, older, oldest = (
        entry("old", 50, quiet=10),
        entry("older", 50, quiet=20),
        entry("oldest", 5, quiet=30),
    )
    found = [decide(claim(size), 10, old, oldest, older) for size in (10, 15, 60, 65, 110, 115, 116)]
    assert found == [
        "take",
        ["oldest"],
        ["older"],
        ["oldest", "older"],
        ["older", "old"],
        ["oldest", "older", "old"],
        "hopeless",
    ]


def test_those_that_cannot_leave_do_not_count():
    for fields in (
        {"has_idle": False},
        {"obstacle": "it has managed memory"},
        {"card": "GPU-1"},
        {"updated": NOW - 9},
    ):
        assert decide(claim(50, age=5), 0, entry("other", 100, **fields)) == "hopeless"
    assert decide(claim(50), 0, entry("yet to answer", 1, updated=NOW - 9)) == "wait"


def test_a_service_counts_with_its_workers_and_standbys():
    service = entry("service", 20, "service")
    workers = [entry("service", 30, "worker", group=service.group) for _ in range(2)]
    assert decide(claim(80), 0, workers[0], service, workers[1]) == ["service"]
    assert decide(claim(60), 0, *workers) == "wait"
    assert decide(claim(80, group=service.group), 0, service, *workers) == "hopeless"


def test_a_busy_program_is_waited_for_and_a_busy_service_has_a_turn_of_several_swaps():
    assert decide(claim(50), 0, entry("program", 50, quiet=0.2)) == "wait"
    turns = [entry("service", 50, "service", quiet=0, since=NOW - age, swap_seconds=1) for age in (5.9, 6.1)]
    assert [decide(claim(50), 0, each) for each in turns] == ["wait", ["service"]]
    crowd = [claim(1, "returning", age=-1) for _ in range(4)]
    assert decide(claim(50), 0, turns[0], *crowd) == ["service"]


def test_nobody_else_leaves_while_enough_room_is_on_its_way():
    assert decide(claim(50), 0, entry("going", 50, state="leaving"), entry("quiet", 50)) == "wait"
    frozen = entry("going", 50, state="leaving", updated=NOW - 5)
    assert decide(claim(50, age=5), 0, frozen, entry("quiet", 50)) == ["quiet"]


def test_room_is_kept_for_whoever_is_taking_it_even_if_that_one_is_frozen():
    assert decide(claim(50), 80, claim(50, "returning", "taking", age=-1)) == "wait"
    assert decide(claim(50), 80, claim(50, "returning", "taking", updated=0), entry("quiet", 50)) == ["quiet"]
    assert decide(claim(30), 80, claim(50, "returning", "taking")) == "take"


def test_nobody_takes_room_while_a_process_measures_what_its_leaving_frees():
    assert decide(claim(1), 80, claim(0, "measuring", "taking")) == "wait"
    assert decide(claim(1), 80, claim(0, "measuring", "taking", updated=NOW - 9)) == "take"


def test_returns_go_in_order_but_work_on_the_card_does_not_wait_for_them():
    assert decide(claim(50, "returning"), 80, claim(50, "returning", age=1)) == "wait"
    assert decide(claim(50, "returning", age=2), 80, claim(50, "returning", age=1)) == "take"
    assert decide(claim(50, "returning"), 80, claim(50, "returning", age=9, updated=NOW - 5)) == "take"
    assert decide(claim(50), 80, claim(500, "returning", age=1)) == "take"


def test_of_two_that_need_each_other_the_later_one_yields():
    for role, theirs, ours in (("program", ["second"], "wait"), ("worker", "wait", "give way")):
        first, second = entry("first", 100, role), entry("second", 100, role)
        early, late = claim(100, age=1, group=first.group), claim(100, group=second.group)
        assert [decide(each, 50, first, second, early, late) for each in (early, late)] == [theirs, ours]


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(
    st.integers(1, 300),
    st.integers(0, 100),
    st.lists(st.tuples(st.integers(0, 100), st.floats(0, 5), st.booleans())),
)
def test_whoever_is_asked_may_leave_and_is_needed_and_together_they_are_enough(size, free, others):
    entries = [entry("other", held, quiet=quiet, has_idle=has_idle) for held, quiet, has_idle in others]
    verdict, leaving = _native.decide(claim(size), free, entries, NOW, PATIENCE)
    room = free + sum(each.on_card for each in leaving)
    assert (verdict == "take") == (free >= size)
    assert (verdict == "hopeless") == (free + sum(each.on_card for each in entries if each.has_idle) < size)
    assert all(
        each.has_idle and each.quiet_since <= NOW - 0.5 and room - each.on_card < size <= room
        for each in leaving
    )
