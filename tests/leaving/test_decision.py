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
    return [each.name + " parks" * (each.state.name == "parked") for each in leaving] or verdict


def service(name, weights, contexts, **fields):
    return entry(name, weights + contexts, "service", weights=weights, **fields)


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


def test_a_service_parks_if_its_weights_are_enough_and_the_last_used_keeps_its_contexts():
    one, parked = service("one", 40, 10, quiet=5), service("parked", 0, 10, state="parked")
    assert [decide(claim(size), 0, one) for size in (40, 41)] == [["one parks"], ["one"]]
    assert [decide(claim(size), 0, one, parked) for size in (10, 40, 50, 60)] == [
        ["parked"],
        ["one parks"],
        ["parked", "one parks"],
        ["parked", "one"],
    ]


def test_no_program_leaves_so_that_a_service_may_keep_its_contexts():
    assert decide(claim(45), 0, service("one", 40, 10, quiet=5), entry("program", 20)) == ["one"]


def test_contexts_leave_room_for_that_of_a_neighbour_which_is_away():
    one, parked = service("one", 40, 10, quiet=5), service("parked", 0, 10, state="parked")
    away = entry("away", 0, state="away", on_host=50)
    assert [decide(claim(size), 0, one, away) for size in (30, 31)] == [["one parks"], ["one"]]
    assert [decide(claim(size), 0, one, parked, away) for size in (30, 31, 41)] == [
        ["one parks"],
        ["parked", "one parks"],
        ["parked", "one"],
    ]


def test_a_turn_is_shorter_where_parking_will_end_it():
    busy = service("busy", 40, 10, quiet=0, since=NOW - 1, swap_seconds=1)
    assert [decide(claim(size), 0, busy) for size in (40, 41)] == [["busy parks"], "wait"]


def test_a_parked_service_that_waits_gives_way_only_to_a_claim_that_needs_its_contexts_room():
    busy = service("busy", 40, 10, quiet=0, since=NOW)
    first, second = (service("parked", 0, 10, state="arriving") for _ in range(2))
    waking = claim(40, "waking", group=second.group)

    def verdict(other):
        return decide(waking, 5, busy, first, second, other, waking)

    found = [verdict(claim(size, "waking", age=1, group=first.group)) for size in (5, 6, 15, 16, 55, 56)]
    assert found == ["wait", "give way", "give way", "wait", "wait", "give way"]
    assert verdict(claim(56, "waking", age=-1, group=first.group)) == "wait"
    assert verdict(claim(56, "returning", age=9, updated=NOW - 5)) == "wait"
    assert verdict(claim(16, age=-1, group=busy.group)) == "give way"


def test_two_services_that_were_asked_to_leave_and_need_each_others_room_do_not_both_wait():
    first, second = (service("draining", 90, 10, state="leaving", quiet=0) for _ in range(2))
    early, late = claim(60, age=1, group=first.group), claim(60, group=second.group)
    assert [decide(each, 50, first, second, early, late) for each in (early, late)] == ["wait", "give way"]
    assert decide(early, 50, first, second, early, late, entry("bystander", 10)) == ["bystander"]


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
    own = service("service", 20, 0)
    workers = [entry("service", 30, "worker", group=own.group) for _ in range(2)]
    assert decide(claim(80), 0, workers[0], own, workers[1]) == ["service"]
    assert decide(claim(20), 0, workers[0], own, workers[1]) == ["service parks"]
    assert decide(claim(60), 0, *workers) == "wait"
    assert decide(claim(80, group=own.group), 0, own, *workers) == "hopeless"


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


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(
    st.integers(1, 300),
    st.lists(st.tuples(st.integers(0, 100), st.integers(1, 30), st.floats(1, 5))),
    st.booleans(),
)
def test_what_services_free_by_parking_or_leaving_is_enough(size, others, is_any_away):
    entries = [
        service("other", weights, contexts, quiet=quiet, state="present" if weights else "parked")
        for weights, contexts, quiet in others
    ]
    held = {each.id: {"parked": each.weights, "away": each.on_card} for each in entries}
    away = [entry("away", 0, state="away", on_host=1)] * is_any_away
    verdict, leaving = _native.decide(claim(size), 0, entries + away, NOW, PATIENCE)
    freed = [held[each.id][each.state.name] for each in leaving]
    assert all(freed)
    assert (sum(freed) >= size) == (verdict != "hopeless")
