import importlib.util
import json
import pathlib

import pytest

from examples.tiny_models import save_gpt2
from support import run_python

NOTEBOOK = pathlib.Path(__file__).parents[2] / "examples" / "notebook.ipynb"
OFFLINE = {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}

pytestmark = pytest.mark.skipif(importlib.util.find_spec("transformers") is None, reason="needs transformers")

# Each prints the name of the error that each cell raised, or null.
IN_A_KERNEL = """
import json, os, sys
from jupyter_client import KernelManager

os.chdir(os.environ["JUPYTER_RUNTIME_DIR"])  # The sockets' paths must be short.
manager = KernelManager(transport="ipc", ip="kernel", connection_file="kernel.json")
manager.start_kernel()
try:
    client = manager.blocking_client()
    client.start_channels()
    client.wait_for_ready(60)
    replies = [client.execute_interactive(cell, timeout=100, stop_on_error=False) for cell in sys.argv[1:]]
finally:
    manager.shutdown_kernel(now=True)
print("\\n" + json.dumps([reply["content"].get("ename") for reply in replies]))
"""
IN_A_SCRIPT = """
import json, sys, traceback

errors = []
for cell in sys.argv[1:]:
    try:
        exec(cell)
        errors.append(None)
    except Exception as error:
        traceback.print_exc()
        errors.append(type(error).__name__)
print("\\n" + json.dumps(errors))
"""

SAME_ANSWER = """
assert type(output).__name__.startswith("CausalLMOutput") and output.logits.is_cpu
assert torch.allclose(model(**inputs).logits, output.logits)
assert tokens[0, inputs["input_ids"].shape[1]] == output.logits[0, -1].argmax()
"""


def code_cells():
    return [cell for cell in json.loads(NOTEBOOK.read_text())["cells"] if cell["cell_type"] == "code"]


def errors_of_cells(runner, folder, afterwards, **machine):
    save_gpt2(folder / "model")
    cells = {cell["id"]: "".join(cell["source"]) for cell in code_cells()}
    cells |= {"choose": f"MODEL = {str(folder / 'model')!r}", **afterwards}
    places = dict.fromkeys(["IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"], folder)
    done = run_python(["-c", runner, *cells.values()], env=OFFLINE | places, **machine)
    print(done.stdout, done.stderr)
    errors = json.loads(done.stdout.splitlines()[-1])
    return {name: error for name, error in zip(cells, errors, strict=True) if error}


def test_the_notebook_is_saved_without_outputs():
    assert not any(cell["outputs"] or cell["execution_count"] for cell in code_cells())


def test_in_a_real_kernel_only_the_cell_with_the_bad_token_fails(tmp_path):
    pytest.importorskip("ipykernel")
    assert errors_of_cells(IN_A_KERNEL, tmp_path, {"same": SAME_ANSWER}) == {"fault": "IndexError"}


@pytest.mark.gpu
def test_on_a_gpu_the_cells_after_a_device_side_assert_work(tmp_path):
    where = """
health = model.wait_ready().health()
assert (health.faults, {worker.device for worker in health.workers}) == (1, {"cuda:0"}), health
assert not torch.cuda.is_initialized()
"""
    runner = IN_A_KERNEL if importlib.util.find_spec("ipykernel") else IN_A_SCRIPT
    errors = errors_of_cells(runner, tmp_path, {"same": SAME_ANSWER, "where": where}, real=True)
    assert errors == {"fault": "ContextLost"}
