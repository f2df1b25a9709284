"""What mypy makes of a user's program."""

import re
import subprocess
import sys

import pytest

from oakum.service.client.annotations import Options
from oakum.service.settings import OPTIONS

PROGRAM = """
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, assert_type

import numpy as np
import oakum

def load_array(device: oakum.Device) -> Callable[[str], np.ndarray]:
    raise NotImplementedError

def load(device: oakum.Device) -> Callable[[str], float]:
    return lambda text: 1.0

def load_words(device: oakum.Device) -> Callable[[str], Iterator[str]]:
    return iter

def load_async(device: oakum.Device) -> Callable[[int], Coroutine[Any, Any, bytes]]:
    raise NotImplementedError

@oakum.batched(max_size=4)
def lengths(texts: list[str]) -> list[int]:
    return [len(text) for text in texts]

def load_lengths(device: oakum.Device) -> Callable[[str], int]:
    return lengths

def use(client: oakum.Client, typed: oakum.Client[[str], float]) -> None:
    assert_type(client(1, 2), Any)

async def main() -> None:
    with oakum.Service(load, timeout=3, limit="1GiB").wait_ready() as service:
        assert_type(service("a"), float)
        assert_type(await service.options(priority=1).acall("a"), float)
        assert_type(service.submit("a").result(), float)
        assert_type(next(service.map(["a"])), float)
        assert_type(next(service.map_unordered(["a"], return_exceptions=True)), tuple[int, float | Exception])
        use(service.method("other"), service)
        service(1)  # wrong
        service.options(priorty=1)  # wrong
        service.embed("a")  # wrong
    assert_type(next(oakum.Service(load_words).stream("a")), str)
    assert_type(oakum.Service(load_array)("a"), np.ndarray)
    assert_type(oakum.Service(load_async)(1), bytes)
    assert_type(oakum.Service(load_lengths)("a"), int)
    assert_type(oakum.Service("model:load")(1, b=2), Any)
    assert_type(oakum.connect("model.sock")(1), Any)
    oakum.Service(lambda device: {"a": abs}).method("a")(1)
    lengths(["a"])  # wrong
    oakum.Service(load, timeuot=3)  # wrong
    oakum.Service(load, workers="2")  # wrong
"""


def test_mypy_knows_a_calls_result_and_rejects_a_wrong_argument_and_a_misspelt_option(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--strict", "program.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    wrong = {number for number, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"^program.py:(\d+): error", done.stdout, re.MULTILINE))) == wrong, (
        done.stdout
    )


def test_every_option_has_a_type():
    assert set(Options.__annotations__) == set(OPTIONS)
