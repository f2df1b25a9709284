"""``oakum serve``'s ``--arg``, ``--warmup`` and ``--log-level``."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Literal

import pytest

import oakum
from recovery.common import raises
from service.common import LONG
from serving.common import command, serving
from support import isolated
from support.driver import wait_until


def load(
    device,
    name: str,
    top_k: int = 1,
    half: bool = False,
    sizes: list[int] | None = None,
    folder: Path | None = None,
    mode: Literal["a", "b"] = "a",
    scale=1.0,
    note=None,
):
    logging.getLogger("model").info("loading %s", name)
    values = [name, top_k, half, sizes, folder, mode, scale, note]
    return {"values": lambda: values, "add": values.append}


def warm(model):
    model["add"]("warm")


@isolated(on="none")
def test_arguments_are_converted_by_annotations_and_the_warm_up_is_given_the_model():
    pairs = [
        "name=007=x",
        " top-k = 5 ",
        "half=Yes",
        "sizes=[1, 2]",
        "folder=/m",
        "mode=b",
        "scale=2",
        "note=3",
    ]
    flags = [f"--arg={pair}" for pair in pairs]
    with (
        serving(
            *flags, "--warmup", "serving.test_arguments:warm", load="serving.test_arguments:load"
        ) as server,
        oakum.connect(server.path) as client,
    ):
        expected = ["007=x", 5, True, [1, 2], Path("/m"), "b", 2.0, "3", "warm"]
        assert client.wait_ready(LONG).method("values")() == expected
        assert client.reload(LONG).method("values")() == expected
        wait_until(lambda: "INFO loading 007=x" in server.log())


@pytest.mark.parametrize(
    ("pair", "words"),
    [("topk=5", "Did you mean top_k?"), ("top_k=many", "--arg top_k='many' does not fit"), ("mode=c", "'c'")],
)
@isolated(on="none")
def test_an_argument_that_does_not_fit_is_named(pair, words):
    with (
        serving("--arg=name=a", "--arg", pair, load="serving.test_arguments:load") as server,
        oakum.connect(server.path) as client,
        raises(oakum.Unavailable, words),
    ):
        client.wait_ready(LONG)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--arg=x"], "NAME=VALUE"),
        (["--arg=x=1", "--arg=x=2"], "twice"),
        (["--log-level=loud"], "log_level must"),
    ],
)
def test_a_wrong_flag_is_refused(flags, words):
    done = command("serve", "model:load", "--socket=absent.sock", *flags)
    assert (done.returncode, words in done.stderr) == (2, True)
