import itertools
import pathlib
import re

import pytest

from support import run_python
from support.processes import describe

EXAMPLE = str(pathlib.Path(__file__).parents[2] / "examples" / "chat.py")


def test_readers_stream_side_by_side_and_one_that_leaves_stops_its_generation():
    hub = pytest.importorskip("huggingface_hub")
    try:
        folder = hub.snapshot_download(
            "distilbert/distilgpt2", allow_patterns=["*.json", "*.txt", "model.safetensors"]
        )
    except hub.errors.LocalEntryNotFoundError:
        pytest.skip("needs the Hugging Face hub")
    prompts = ["One, two, three,", "", "1, 2, 3, 4, 5,", "One, two, three,"]
    done = run_python(
        [EXAMPLE, *prompts, "--model", folder, "--words", "12"],
        env={"OMP_NUM_THREADS": "1"},
        check=False,
        timeout=280,
    )
    assert (done.returncode, "Answer 2 failed: The prompt is empty" in done.stderr) == (1, True), describe(
        done
    )
    answers = dict(re.findall(r"^Answer (\d): (.*)", done.stdout, re.MULTILINE))
    assert answers["1"] == answers["4"]
    assert answers["1"].startswith("four, five, six,")
    assert answers["3"].startswith("6, 7, 8, 9,")
    readers = re.findall(r"^(\d): ", done.stdout, re.MULTILINE)
    assert len(list(itertools.groupby(readers))) > 3
    # Each could have had 500, and runs at most 8 ahead of its reader.
    assert len(readers) <= int(re.search(r"made (\d+) tokens", done.stdout)[1]) <= len(readers) + 3 * 8
