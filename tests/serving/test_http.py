"""``oakum serve --http``, with curl, tritonclient and raw sockets on loopback."""

import contextlib
import hashlib
import http.client
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from docs import manual
from service.common import LONG, family
from service.models import Gate, lines
from serving.common import command, socket_path
from support.driver import wait_until
from support.processes import environment

pytest.importorskip("uvicorn")
from serving.http_models import EXPOSED

JSON = {"content-type": "application/json"}


class Site:
    def __init__(self, folder, process):
        self.folder, self.process = folder, process
        wait_until(lambda: re.search(r"http://.*:(\d+)", self.log()), LONG)
        self.port = int(re.search(r"http://.*:(\d+)", self.log())[1])

    def log(self):
        return (self.folder / "log").read_text()

    def fronts(self):
        return [pid for pid, name in family(self.process.pid).items() if name == "oakum-http"]

    def send(self, route, body=None, headers=JSON):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=LONG)
        body = body if isinstance(body, bytes | None) else json.dumps(body)
        connection.request("GET" if body is None else "POST", route, body, headers)
        return connection

    def ask(self, *request):
        return self.read(self.send(*request))

    def read(self, connection):
        with contextlib.closing(connection), connection.getresponse() as response:
            self.headers, body = response.headers, response.read()
            return response.status, json.loads(body) if "json" in response.headers["content-type"] else body

    def curl(self, route, *arguments):
        line = ["curl", "-sS", "--noproxy", "*", f"localhost:{self.port}{route}", *arguments]
        return subprocess.run(line, capture_output=True, check=True, timeout=LONG).stdout

    def fail(self, how):
        status, body = self.ask("/call/fail", [how])
        return status, body["kind"], body["retry"]


@contextlib.contextmanager
def running(folder, *flags, load="serving.http_models:Model", env=None):
    line = [
        sys.executable,
        "-m",
        "oakum",
        "serve",
        load,
        "--http=0",
        f"--expose={','.join(EXPOSED)}",
        *map(str, flags),
    ]
    with (
        environment(env={"HTTP_FOLDER": str(folder), **(env or {})}) as variables,
        (folder / "log").open("w") as log,
        subprocess.Popen(line, stdout=log, stderr=log, env=variables) as process,
    ):
        try:
            yield Site(folder, process)
            process.terminate()
            assert process.wait(LONG) == 0
        finally:
            process.kill()
            print((folder / "log").read_text())


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    flags = "--standby=1", "--max-body=1MiB", "--body-timeout=1s", '--warmup=["warm", 2]', "--name=shout"
    with running(tmp_path_factory.mktemp("site"), *flags) as site:
        yield site


def test_curl_sends_a_text_a_photo_and_a_form_and_reads_a_stream(site):
    photo = site.folder / "photo.jpg"
    photo.write_bytes(data := np.random.default_rng(0).bytes(300_000))
    digest = hashlib.sha1(data).hexdigest()
    assert (
        json.loads(site.curl("/call", "-H", "content-type: application/json", "-d", '{"text": "hello"}'))[
            "text"
        ]
        == "HELLO"
    )
    assert json.loads(site.curl("/call", "-H", "content-type: text/plain", "-d", "café"))["text"] == "CAFÉ"
    assert json.loads(site.curl("/call/photo", "--data-binary", f"@{photo}"))["digest"] == digest
    form = site.curl(
        "/call/photo", "-F", f"file=@{photo}", "-F", "scale= 0.5", "-F", "tags=a", "-F", "tags=b"
    )
    assert json.loads(form) == {"digest": digest, "scale": 0.5, "tags": ["a", "b"]}
    assert json.loads(site.curl("/call/photo", "-F", f"file=@{photo}", "-F", "tags=a"))["tags"] == ["a"]
    assert site.curl("/call/reverse", "--data-binary", f"@{photo}") == data[::-1]
    assert site.curl("/call/count", "-N", "-F", "most=20") == b"".join(
        b"data: %d\n\n" % it for it in range(20)
    )


@pytest.mark.parametrize(("page", "answer"), [("README.md", b"7.0"), ("docs/http.md", b'"HELLO"')])
def test_the_manuals_two_lines_work(page, answer, tmp_path):
    blocks = list(manual.blocks(page))
    model = next(block.code for block in blocks if block.language == "python").partition(
        "\nwith oakum.Service"
    )[0]
    serve, curl = map(shlex.split, next(block.code for block in blocks if block.tested_by).splitlines())
    (tmp_path / "model.py").write_text(model)
    with running(tmp_path, *serve[5:7], load=serve[2], env={"PYTHONPATH": str(tmp_path)}) as site:
        assert site.curl(curl[1].removeprefix(f"localhost:{serve[4]}"), *curl[2:]) == answer


def test_annotations_convert_and_check_the_arguments(site):
    good = {
        "query": {"text": "a"},
        "person": {"name": "b", "age": 3},
        "row": [1, 2.0],
        "extra": {"name": "c", "age": 1},
    }
    answer = {
        "query": {"text": "a", "top": 3},
        "person": good["person"],
        "row": [2, 4],
        "extra": "Person",
        "sum": 3,
    }
    assert site.ask("/call/typed", good) == (200, answer)
    for change, words in [
        ({"query": {"top": 1}}, "query does not fit: Object missing required field `text`"),
        ({"person": {"name": "b", "age": -1}}, "person does not fit: age: Input should be greater"),
        ({"row": [1.5]}, "do not fit int16"),
        ({"row": [1 << 20]}, "do not fit int16"),
        ({"row": [[1], [2, 3]]}, "row does not fit"),
        ({"row": ["a"]}, "array of numbers"),
        ({"other": 1}, "unexpected keyword argument 'other'"),
    ]:
        status, body = site.ask("/call/typed", good | change)
        assert (status, body["kind"], words in body["error"]) == (400, "BadRequest", True), body
    assert [site.ask("/call", body)[0] for body in ({}, {"text": 5}, ["a", "b"], ["a", 1, 2], b"{", b"")] == [
        400
    ] * 6
    assert (
        site.ask("/call/", b'\xef\xbb\xbf["a", 2]', {"Content-Type": "Application/JSON; charset=utf-8"})[1][
            "text"
        ]
        == "AA"
    )
    assert site.ask("/call/echo", {"self": None, "a": [1e-3]})[0] == 400
    assert site.ask("/call/echo", "text") == (200, [["text"], {}])


def test_each_error_has_its_status_and_nothing_private(site):
    assert {how: site.fail(how) for how in ("own", "refused", "full", "abort", "nan", "inf", "object")} == {
        "own": (500, "Secret", False),
        "refused": (400, "BadRequest", False),
        "full": (503, "OutOfMemory", True),
        "abort": (500, "WorkerDied", False),
        "nan": (500, "NotFinite", False),
        "inf": (500, "NotFinite", False),
        "object": (500, "TypeError", False),
    }
    assert site.ask("/call/fail", ["null"]) == (200, [None, 1.5])
    for how in ("own", "abort", "full"):
        assert not re.search(r"secret|\.py|Traceback", site.ask("/call/fail", [how])[1]["error"])
    assert (site.headers["retry-after"], "/secret/path" in site.log()) == ("1", True)
    events = site.ask("/call/count", [2, "own"])[1].decode().split("\n\n")
    assert (events[:2], json.loads(events[2].removeprefix("event: error\ndata: "))["kind"]) == (
        ["data: 0", "data: 1"],
        "Secret",
    )
    assert site.ask("/call/count", [0, "refused"])[0] == 400
    routes = (
        "/call/hidden",
        "/call/absent",
        "/call/__init__",
        "/call/:describe",
        "/call/echo/more",
        "/other",
        "/v2/models/shout.hidden/infer",
    )
    assert {site.ask(route, {})[0] for route in routes} == {404}
    assert (site.ask("/call")[0], site.headers["allow"]) == (405, "POST")


def test_a_body_that_is_too_large_too_deep_or_too_slow_is_refused(site):
    def raw(text):
        with socket.create_connection(("127.0.0.1", site.port), LONG) as stream:
            stream.sendall(b"POST /call/reverse HTTP/1.1\r\nhost: localhost\r\n" + text)
            return int(stream.recv(100).split()[1])

    assert raw(b"content-length: 1048577\r\n\r\n") == 413
    assert raw(b"transfer-encoding: chunked\r\n\r\n100001\r\n" + bytes(0x100001)) == 413
    assert raw(b"content-length: 5\r\n\r\nab") == 408
    assert raw(b"content-length: 2\r\ncontent-encoding: gzip\r\n\r\nab") == 415
    assert site.ask("/call/reverse", bytes(1 << 20), {})[0] == 200
    assert [site.ask("/call/echo", b"[" * depth + b"]" * depth)[0] for depth in (64, 65, 100_000)] == [
        200,
        400,
        400,
    ]
    cut = b'--b\r\nContent-Disposition: form-data; name="a"\r\n\r\n1'
    assert (
        site.ask("/call/echo", cut, {"content-type": "multipart/form-data; boundary=b"})[1]["error"]
        == "The form is cut short."
    )


def test_a_web_page_cannot_call_it(site):
    own = f"127.0.0.1:{site.port}"
    pages = [{"origin": "http://page.example"}, {"origin": "null"}, {"origin": "http://localhost:1"}]
    pages += [
        {"host": f"page.example:{site.port}", "origin": f"http://page.example:{site.port}"},
        {"sec-fetch-site": "cross-site"},
    ]
    assert {site.ask("/call", ["a"], JSON | headers)[0] for headers in pages} == {403}
    assert {
        site.ask("/call", ["a"], JSON | headers)[0]
        for headers in ({"origin": f"http://{own}"}, {"host": "[::1]:80"})
    } == {200}


def test_connections_share_batches_and_one_that_leaves_cancels_its_request_or_stream(site):
    with ThreadPoolExecutor(16) as threads:
        rows = [row for _, row in threads.map(lambda number: site.ask("/call/company", [number]), range(200))]
    assert ([number for number, _ in rows], max(size for _, size in rows) > 1) == (list(range(200)), True)
    with contextlib.closing(site.send("/call/until_cancelled", {})):
        wait_until(lambda: lines(site.folder / "began"), LONG)
    closed = len(lines(site.folder / "closed"))
    with (
        contextlib.closing(site.send("/call/count", [10**12])) as connection,
        connection.getresponse() as response,
    ):
        assert response.readline() == b"data: 0\n"
    wait_until(lambda: len(lines(site.folder / "closed")) > closed, LONG)


def test_ids_priorities_and_traces_pass_through(site):
    assert (
        site.ask("/call", ["a"], JSON | {"X-Request-ID": "r-7"})[1]["id"]
        == site.headers["x-request-id"]
        == "r-7"
    )
    assert site.ask("/call", ["a"])[1]["id"] == site.headers["x-request-id"] != "r-7"
    assert "INFO shouting (request r-7)" in site.log()
    assert {
        site.ask("/call", ["a"], JSON | wrong)[0]
        for wrong in ({"x-request-id": "x" * 201}, {"oakum-priority": "high"})
    } == {400}
    parent = f"{7:032x}-{9:016x}"
    assert site.ask("/call/span", {}, JSON | {"traceparent": f"00-{parent}-01"}) == (200, parent)

    def queued():
        return float(re.search(rb"\noakum_service_queued_requests\S* (\S+)", site.ask("/metrics")[1])[1])

    gate, waiting = Gate(site.folder), [site.send("/call/hold", {})]
    gate.await_arrivals()
    infer = {
        "inputs": [{"name": "text", "shape": [1], "datatype": "BYTES", "data": ["first"]}],
        "parameters": {"priority": 1},
    }
    for request in [
        ("/call/note", ["last"]),
        ("/call/note", ["second"], JSON | {"oakum-priority": " 5"}),
        ("/v2/models/shout.note/infer", infer),
    ]:
        waiting.append(site.send(*request))
        wait_until(lambda: queued() == len(waiting) - 1, LONG)
    gate.open()
    list(map(site.read, waiting))
    assert lines(site.folder / "notes") == ["[b'first']", "second", "last"]


def test_the_openapi_page_has_the_annotations_and_the_docstring(site):
    document = site.ask("/openapi.json")[1]
    assert set(document["paths"]) == {"/call", *(f"/call/{name}" for name in EXPOSED)}

    def arguments(route):
        return document["paths"][route]["post"]["requestBody"]["content"]["application/json"]["schema"]

    assert arguments("/call") == {
        "type": "object",
        "properties": {"text": {"type": "string"}, "times": {"type": "integer"}},
        "required": ["text"],
    }
    assert arguments("/call/company")["properties"] == {"numbers": {"type": "integer"}}
    typed = arguments("/call/typed")["properties"]
    assert (typed["person"]["required"], typed["row"]) == (["name", "age"], {"type": "array"})
    assert document["components"]["schemas"][typed["query"]["$ref"].rpartition("/")[2]]["required"] == [
        "text"
    ]
    assert document["paths"]["/call/count"]["post"]["responses"]["200"]["content"] == {
        "text/event-stream": {"schema": {"type": "integer"}}
    }
    assert b"Shouts &lt;b&gt;the text&lt;/b&gt;." in site.ask("/docs")[1]


TRITON = """
import sys, numpy as np, tritonclient.http as triton, tritonclient.utils as utils
client = triton.InferenceServerClient(sys.argv[1])
assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("shout", "1")
assert not client.is_model_ready("other") and not client.is_model_ready("shout", "2")
assert client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
metadata = client.get_model_metadata("shout")
assert metadata["inputs"] == [
    {"name": "text", "datatype": "BYTES", "shape": [1]}, {"name": "times", "datatype": "INT64", "shape": [1]}
], metadata
assert [each["name"] for each in metadata["outputs"]] == ["text", "id"], metadata

def infer(model, arrays, is_binary, **options):
    inputs = []
    for name, array in arrays.items():
        inputs.append(triton.InferInput(name, array.shape, utils.np_to_triton_dtype(array.dtype)))
        inputs[-1].set_data_from_numpy(array, binary_data=is_binary)
    return client.infer(model, inputs, **options)

kinds = "? u1 u2 u4 u8 i1 i2 i4 i8 f2 f4 f8".split()
arrays = {kind: np.arange(6).reshape(2, 3).astype(kind) for kind in kinds}
arrays |= {"top": np.array([2**64 - 1], "u8"), "none": np.zeros((0, 4))}
arrays["text"] = np.array([["é".encode(), b""]], object)
for is_binary in (True, False):
    outputs = [triton.InferRequestedOutput(name, binary_data=is_binary) for name in arrays]
    result = infer("shout.tensors", arrays, is_binary, outputs=outputs, request_id="t-1")
    for name, array in arrays.items():
        found = result.as_numpy(name)
        if name == "text" and not is_binary:
            found = np.char.encode(found.astype(str)).astype(object)
        assert (found.dtype, found.tolist()) == (array.dtype, array.tolist()), name
    assert result.get_response()["id"] == "t-1"
    shouted = infer("shout", {"text": np.array([b"hi"], object), "times": np.array([2])}, is_binary)
    assert shouted.as_numpy("text").tolist() == [b"HIHI"]
odd = {"nan": np.array([np.nan, -np.inf], "f4"), "zeros": np.array([b"\\xff\\0"], object)}
result = infer("shout.tensors", odd, True)
assert (result.as_numpy("nan").tobytes(), result.as_numpy("zeros")[0]) == (odd["nan"].tobytes(), b"\\xff\\0")
try:
    infer("shout", {"other": np.ones(1)}, True)
except utils.InferenceServerException as error:
    print(error.status(), error.message())
"""


def test_tritonclient_checks_health_reads_metadata_and_infers(site):
    pytest.importorskip("tritonclient")
    wait_until(lambda: site.ask("/ready")[0] == 200, LONG)
    done = subprocess.run(
        [sys.executable, "-c", TRITON, f"127.0.0.1:{site.port}"], capture_output=True, text=True, timeout=LONG
    )
    assert done.stdout.startswith("400 The arguments do not fit"), done.stderr


def test_a_tensor_whose_shape_and_data_disagree_is_refused(site):
    def infer(tail=b"", **tensor):
        header = json.dumps({"inputs": [{"name": "x", "shape": [2], "datatype": "INT8"} | tensor]}).encode()
        return site.ask(
            "/v2/models/shout.tensors/infer",
            header + tail,
            {"inference-header-content-length": str(len(header))},
        )

    def binary(size):
        return {"parameters": {"binary_data_size": size}}

    for (status, body), words in [
        (infer(b"ab", shape=[1 << 40, 1 << 40], **binary(2)), "and it has 2"),
        (infer(b"ab", **binary(1 << 39)), "only 2 are left"),
        (infer(b"abc", **binary(2)), "1 bytes that belong to no input"),
        (infer(b"\xff\xff\xff\xff", datatype="BYTES", **binary(4)), "cut short"),
        (infer(data=[], shape=[30000, 30000, 0]), "it is empty"),
        (infer(data=[1]), "shape has 2 values, and its data 1"),
        (infer(data=[1, 128]), "do not fit INT8"),
        (infer(data=[1, 0.5]), "cannot hold a float"),
        (infer(data=[1, 1e9], datatype="FP16"), "do not fit float16"),
        (infer(data=[1, 2], shape=[-2]), ">= 0"),
        (infer(data=[1, 2], datatype="int8"), "no datatype 'int8'"),
    ]:
        assert (status, words in body["error"]) == (400, True), body
    output = {"name": "x", "datatype": "FP32", "shape": [2], "data": [1.0, -2.0]}
    assert infer(b"\x80\x3f\x00\xc0", datatype="BF16", **binary(4))[1]["outputs"] == [output]


def test_tensors_come_as_lists_and_the_front_never_imports_the_framework(tmp_path):
    with running(tmp_path, load="serving.http_models:load_torch") as site:
        assert site.ask("/call", [[1, 1.5]]) == (200, {"doubled": [2, 3], "total": 5})
        assert [site.ask("/call", [[1, 1.5], kind]) for kind in ("float32", "bfloat16")] == [
            (200, [2, 3])
        ] * 2
        assert (site.ask("/call", [[1], "absent"])[1]["kind"], site.ask("/call", {})[0]) == (
            "AttributeError",
            400,
        )
        assert "libtorch" not in Path(f"/proc/{site.fronts()[0]}/maps").read_text()


def test_with_a_token_only_the_probes_answer_without_it(tmp_path):
    with running(tmp_path, "--timeout=1", "--wait=0.2", env={"OAKUM_HTTP_TOKEN": "open sesame\n"}) as site:
        probes = ["/ready", "/live", "/v2/health/ready", "/v2/health/live"]
        wait_until(lambda: {site.ask(route)[0] for route in probes} == {200}, LONG)
        others = [
            "/metrics",
            "/docs",
            "/openapi.json",
            "/v2",
            "/v2/models/serving.http_models",
            "/v2/models/serving.http_models/ready",
        ]
        assert {site.ask(route)[0] for route in [*others, "/absent"]} == {401}
        assert {
            site.ask("/call", ["a"], JSON | {"authorization": it})[0]
            for it in ("", "Bearer open", "Basic open sesame", "Bearer é")
        } == {401}
        token = JSON | {"authorization": "bearer open sesame", "host": "model.example"}
        assert {site.ask(route, None, token)[0] for route in others} == {200}
        stuck = site.send("/call/hold", {}, token)
        Gate(tmp_path).await_arrivals()
        assert (site.ask("/call", ["a"], token)[1]["kind"], site.headers["retry-after"]) == ("Busy", "1")
        assert site.read(stuck)[0] == 504


def test_a_reload_a_dead_front_and_draining_lose_no_request_of_the_others(tmp_path):
    with (
        socket_path() as path,
        running(tmp_path, "--http-workers=2", "--concurrency=32", "--socket", path) as site,
    ):
        gate, held = Gate(tmp_path), [site.send("/call/hold", {}) for _ in range(24)]
        gate.await_arrivals(24)
        assert command("reload", "--socket", path).returncode == 0
        victim, other = site.fronts()
        os.kill(victim, signal.SIGKILL)
        assert {site.ask("/call", ["a"])[0] for _ in range(24)} == {200}
        assert (len(site.fronts()), other in site.fronts(), victim in site.fronts()) == (2, True, False)
        slow = socket.create_connection(("127.0.0.1", site.port), LONG)
        slow.sendall(
            b"POST /call/reverse HTTP/1.1\r\nhost: localhost\r\n"
            b"expect: 100-continue\r\ncontent-length: 2\r\n\r\n"
        )
        assert b"100 Continue" in slow.recv(100)
        site.process.terminate()

        def is_refused():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", site.port))

        wait_until(is_refused, LONG)
        gate.open()
        with slow, slow.makefile("rb") as response:
            slow.sendall(b"ab")
            assert response.read().endswith(b"\r\n\r\nba")
        statuses = []
        for connection in held:
            with contextlib.suppress(ConnectionError):
                statuses.append(site.read(connection)[0])
        assert (set(statuses), len(statuses) < 24) == ({200}, True)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ([], "--socket PATH, or --http PORT"),
        (["--socket=127.0.0.1:8000"], "use `oakum serve --http`"),
        (["--socket=a.sock", "--expose=run"], "--expose needs --http"),
        (["--http=0.0.0.0:0"], "OAKUM_HTTP_TOKEN, or pass --no-auth"),
        (["--http=eighty"], "PORT or HOST:PORT"),
        (["--http=0", "--http-workers=0"], "http_workers must be"),
        (["--http=0", "--name=a/b"], "name may have"),
        (["--http=0", "--expose=a-b"], "the name of a method"),
    ],
)
def test_a_wrong_flag_is_refused(flags, words, tmp_path):
    done = command("serve", "model:load", *flags, cwd=tmp_path)
    assert (done.returncode, words in done.stderr, os.listdir(tmp_path)) == (2, True, []), done.stderr


def test_a_port_that_is_taken_is_refused(site):
    done = command("serve", "model:load", f"--http= LocalHost:{site.port}", "--http-workers=2")
    assert (done.returncode, "Address already in use" in done.stderr) == (1, True)
