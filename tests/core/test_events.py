"""Events: callbacks, counts and the log."""

import dataclasses
import itertools
import json
import logging
import pickle
import queue
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import oakum
from oakum.core import events
from support import isolated, run_python
from support.driver import wait_until


def listen_to_the_log():
    lines = queue.SimpleQueue()
    logger = logging.getLogger("oakum")
    logger.setLevel(logging.INFO)
    logger.addFilter(lambda record: lines.put((record.levelname, record.getMessage())))
    return lines


@isolated(on="none")
def test_an_event_is_logged_and_passed_on_until_stopped():
    lines, seen = listen_to_the_log(), []
    stop = oakum.on_event(seen.append)
    events.emit("fallback", oakum.gpu(1), "detect", "out_of_memory", needed=5)
    stop()
    stop()
    events.emit("retry", None, "detect", "100%s")

    [event] = seen
    assert pickle.loads(pickle.dumps(event)) == event
    assert json.loads(json.dumps(dataclasses.asdict(event)))["device"] == "cuda:1"
    assert lines.get_nowait() == ("WARNING", "detect: fallback on cuda:1 (out_of_memory, needed=5)")
    assert lines.get_nowait() == ("INFO", "detect: retry (100%s)")


@isolated(on="none")
def test_a_failing_callback_stops_neither_the_work_nor_other_callbacks():
    lines, seen = listen_to_the_log(), []
    oakum.on_event(lambda event: 1 / 0)
    oakum.on_event(seen.append)
    events.emit("split", "cpu", "detect", "out_of_memory")
    assert len(seen) == 1
    assert [lines.get_nowait()[0] for _ in range(lines.qsize())] == ["WARNING", "ERROR"]


@isolated(on="none")
def test_a_flood_reaches_callbacks_whole_and_the_log_as_a_sum():
    lines, seen = listen_to_the_log(), []
    oakum.on_event(seen.append)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: events.emit("fallback", "cuda:0", "detect", "busy"), range(1000)))
    assert (len(seen), lines.qsize()) == (1000, 5)

    events._WINDOW_SECONDS = 0.5
    for _ in range(8):
        events.emit("split", "cuda:0", "detect", "out_of_memory")
    assert "3 more of 'split' on cuda:0" in [lines.get(timeout=30) for _ in range(11)][-1][1]


@isolated(on="none")
def test_floods_on_many_gpus_share_one_thread_and_are_each_summed_up():
    lines = listen_to_the_log()

    def flood(gpus):
        for index, _ in itertools.product(gpus, range(6)):
            events.emit("fallback", f"cuda:{index}", "detect", "busy")

    flood(range(8))
    wait_until(lambda: threading.active_count() == 2)
    for index, seconds in ((8, 1), (9, 1.5)):
        events._WINDOW_SECONDS = seconds
        flood([index])
    sums = [text for _, text in (lines.get(timeout=30) for _ in range(52)) if "Left out" in text]
    assert [text.split(" on ")[1][:6] for text in sums] == ["cuda:8", "cuda:9"]


def test_what_was_left_out_of_the_log_is_summed_up_at_exit():
    code = "from oakum.core.events import emit\nfor _ in range(9): emit('fallback', 'cuda:0', 'f', 'busy')"
    assert "4 more of 'fallback' on cuda:0" in run_python(code).stderr.splitlines()[5]


def test_a_callback_must_be_callable():
    with pytest.raises(TypeError, match="function that takes an Event"):
        oakum.on_event([])
