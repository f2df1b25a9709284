"""Runs mosec or LitServe on loopback, with the function that Oakum serves: PEER LOADER DEVICE PORT FRONTS."""

import os
import shutil
import signal
import sys
import traceback

import msgspec
import orjson

import oakum
from benchmarks.service import batched_models

# Their workers are spawned, and find their model through these.
_LOADER, _DEVICE, _SERVER = "PEER_LOADER", "PEER_DEVICE", "PEER_PID"


def write(row):
    """With the encoder that Oakum uses."""
    return orjson.dumps(row, option=orjson.OPT_SERIALIZE_NUMPY)


def load():
    try:
        return getattr(batched_models, os.environ[_LOADER])(oakum.device(os.environ[_DEVICE])).function
    except Exception:
        traceback.print_exc()
        os.kill(int(os.environ[_SERVER]), signal.SIGKILL)  # It would wait for this worker, or start another.
        raise


if (os.environ.get("PEER") or sys.argv[1]) == "mosec":
    import mosec

    class Read(mosec.Worker):
        def deserialize(self, data):
            return msgspec.json.decode(data)["texts"]

        def forward(self, data):
            return data

    class Write(Read):
        def serialize(self, data):
            return write(data)

    class Embed(Write):
        def __init__(self):
            self.embed = load()

        def forward(self, data):
            return list(self.embed(data))

    def run(port, fronts):
        """With cores to spare, JSON has stages of its own. A wait of 0 would be read as 10 ms."""
        sys.argv[1:] = [
            "--address",
            "127.0.0.1",
            "--port",
            str(port),
            "--log-level",
            "error",
            "--timeout",
            "5000",
        ]
        # It seeks its program only among this interpreter's scripts, which misses `pip install --target`.
        folders = os.pathsep.join([f"{mosec.__path__[0]}/../bin", *os.get_exec_path()])
        if not (program := mosec.runtime.get_mosec_path() or shutil.which("mosec", path=folders)):
            sys.exit("The program `mosec` is not on the PATH.")
        mosec.runtime.get_mosec_path = lambda: program
        server = mosec.Server()
        if fronts > 1:
            server.append_worker(Read, num=fronts // 2)
        server.append_worker(Embed, max_batch_size=64, max_wait_time=1)
        if fronts > 1:
            server.append_worker(Write, num=fronts)
        server.run()

else:
    import litserve
    from starlette.responses import Response

    class Embed(litserve.LitAPI):
        def setup(self, device):
            self.embed = load()

        def decode_request(self, request):
            return request["texts"]

        def batch(self, inputs):
            return inputs

        def predict(self, texts):
            return list(self.embed(texts))

        def encode_response(self, output):
            return Response(write(output), media_type="application/json")

    def run(port, fronts):
        api = Embed(max_batch_size=64, batch_timeout=0.001)
        server = litserve.LitServer(
            api, accelerator="cpu", fast_queue=True, timeout=5
        )  # `load` picks the device.
        server.run("127.0.0.1", port, num_api_servers=fronts, log_level="error", generate_client_file=False)


if __name__ == "__main__":
    os.environ["PEER"], os.environ[_LOADER], os.environ[_DEVICE] = sys.argv[1:4]
    os.environ[_SERVER] = str(os.getpid())
    run(*map(int, sys.argv[4:]))
