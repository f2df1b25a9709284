"""Any body gives an answer or a 4xx, and never harms the server."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import oakum

testclient = pytest.importorskip("starlette.testclient")

seeded = settings(
    max_examples=300, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)

texts = st.text(st.characters(), max_size=8)
numbers = st.integers(-3, 3) | st.integers() | st.floats()
names = (
    st.sampled_from(
        ["text", "times", "query", "person", "row", "extra", "name", "age", "file", "scale", "tags"]
    )
    | texts
)
values = st.recursive(
    st.none() | st.booleans() | numbers | texts,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(names, inner, max_size=4),
    max_leaves=12,
)
routes = st.sampled_from(["/call/echo", "/call/typed", "/call/photo", "/call/reverse", "/call/company"])

GOOD = {"query": {"text": "a"}, "person": {"name": "b", "age": 3}, "row": [1]}
FORM = (
    b'--b\r\nContent-Disposition: form-data; name="file"; filename="f"\r\n\r\nabc\r\n'
    b'--b\r\nContent-Disposition: form-data; name="scale"\r\n\r\n2\r\n--b--\r\n'
)
DATATYPES = ["BOOL", "UINT8", "UINT64", "INT32", "INT64", "FP16", "FP32", "FP64", "BF16", "BYTES", "other"]

tensors = st.fixed_dictionaries(
    {
        "name": names,
        "shape": st.lists(st.integers(0, 2) | st.integers(), max_size=3),
        "datatype": st.sampled_from(DATATYPES),
    },
    optional={
        "data": st.lists(numbers, max_size=2) | st.lists(texts, max_size=2) | values,
        "parameters": st.fixed_dictionaries({"binary_data_size": st.integers(-1, 8) | values}),
    },
)


@pytest.fixture(scope="module")
def post():
    from starlette.applications import Starlette

    from oakum.http import App
    from oakum.testing import inline
    from serving.http_models import EXPOSED, Model

    def post(route, body, headers):
        response = client.post(f"/model{route}", content=body, headers=headers)
        # The one 500 is for an answer that JSON cannot carry.
        assert response.status_code in (200, 400) or response.json()["kind"] == "NotFinite", response.text
        statuses.add(response.status_code)

    statuses, app = set(), Starlette()
    with inline(), oakum.Service(Model, devices=["cpu"]) as service:
        app.mount("/model", App(service, name="m", expose=EXPOSED))
        with testclient.TestClient(app) as client:
            yield post
        assert (service.health().faults, {200, 400} <= statuses) == (0, True)


@seeded
@given(routes, values | st.dictionaries(names, values, max_size=2).map(GOOD.__or__))
def test_any_json(post, route, value):
    post(route, json.dumps(value), {"content-type": "application/json"})


@seeded
@given(
    routes,
    st.binary(max_size=40),
    st.sampled_from(["application/json", "text/plain", "multipart/form-data", ""]),
)
def test_any_bytes(post, route, body, kind):
    post(route, body, {"content-type": kind})


@seeded
@given(st.integers(0, len(FORM)), st.integers(0, 8), st.binary(max_size=4))
def test_any_damaged_form(post, at, removed, added):
    post(
        "/call/photo",
        FORM[:at] + added + FORM[at + removed :],
        {"content-type": "multipart/form-data; boundary=b"},
    )


@seeded
@given(
    st.lists(tensors, max_size=2),
    st.dictionaries(st.sampled_from(["id", "outputs", "parameters"]), values, max_size=1),
    st.binary(max_size=8),
    st.integers(-1, 3),
)
def test_any_inference_request(post, inputs, others, tail, error):
    header = json.dumps({"inputs": inputs, **others}).encode()
    length = len(header) + (error if error < 2 else 0)
    post("/v2/models/m.tensors/infer", header + tail, {"inference-header-content-length": str(length)})
