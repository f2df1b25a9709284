"""No value changes on its way to a handler over HTTP, or back."""

import dataclasses
import enum
from collections.abc import Iterator
from pathlib import Path
from typing import Optional

import msgspec
import numpy as np
import pytest

import oakum
from oakum.testing import inline

testclient = pytest.importorskip("starlette.testclient")


@dataclasses.dataclass
class Box:
    size: int = 1


class Colour(enum.StrEnum):
    red = "r"


class Score(msgspec.Struct):
    value: object


class Text(str):
    pass


RESULTS = [
    (np.array(["2020-01-01"], "datetime64[ns]"), ["2020-01-01T00:00:00.000000000"]),
    ({True: Text("a"), None: Path("/m"), np.int64(3): Colour.red}, {"true": "a", "null": "/m", "3": "r"}),
    (Score(np.float32(0.5)), {"value": 0.5}),
    (np.arange(6, dtype="f4").reshape(2, 3).T, [[0, 3], [1, 4], [2, 5]]),
    (np.ma.array([1, 2], mask=[0, 1]), [1, None]),
]


class Model:
    def __init__(self, device):
        pass

    def __call__(self) -> Iterator[int]:
        return iter([1])

    def show(
        self,
        box: Optional["Box"] = None,
        boxes: list["Box"] = (),
        data: bytes = b"",
        parts: list[bytes] = (),
        ids: np.ndarray = None,
        path: Path = None,  # noqa: RUF013
        scale: np.float32 = 1,
    ):
        return {name: repr(value) for name, value in locals().items()}

    def result(self, at):
        return RESULTS[at][0]

    def ids(self):
        return [1, 2**63 + 1]


@pytest.fixture(scope="module")
def client():
    from oakum.http import App

    with (
        inline(),
        oakum.Service(Model, devices=["cpu"]) as service,
        testclient.TestClient(App(service, name="m", expose="show, result, ids")) as client,
    ):
        yield client


@pytest.mark.parametrize(
    ("name", "sent", "arrived"),
    [
        ("box", {"size": 2}, Box(2)),
        ("boxes", [{}], [Box(1)]),
        ("data", "dGVzdA==", b"test"),
        ("ids", [1, 2**63 + 1], np.array([1, 2**63 + 1], "u8")),
        ("ids", None, None),
        ("path", "~/x", Path("~/x")),
        ("scale", 1.5, np.float32(1.5)),
    ],
)
def test_an_argument_arrives_as_it_was_meant(client, name, sent, arrived):
    assert client.post("/call/show", json={name: sent}).json()[name] == repr(arrived)


@pytest.mark.parametrize("sent", [{"boxes": [{"sise": 2}]}, {"ids": [-1, 2**63 + 1]}, {"scale": 1e300}])
def test_an_argument_that_would_change_is_refused(client, sent):
    assert client.post("/call/show", json=sent).status_code == 400


def test_a_forms_text_is_never_base64(client):
    fields = [("data", (None, "test")), ("parts", (None, "test")), ("parts", ("file", b"\xff"))]
    found = client.post("/call/show", files=fields).json()
    assert (found["data"], found["parts"]) == (repr(b"test"), repr([b"test", b"\xff"]))


def test_results_keep_their_values(client):
    assert [client.post("/call/result", json=at).json() for at in range(len(RESULTS))] == [
        each for _, each in RESULTS
    ]
    [output] = client.post("/v2/models/m.ids/infer", json={"inputs": []}).json()["outputs"]
    assert (output["datatype"], output["data"]) == ("UINT64", [1, 2**63 + 1])
    assert client.post("/call").text == "data: 1\n\n"
