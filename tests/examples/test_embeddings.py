import contextlib
import importlib.util
import itertools
import pathlib
import random
import re
import sqlite3

import numpy as np
import pytest

from examples.tiny_models import WORDS, save_bert
from support import run_python
from support.processes import describe

EXAMPLE = str(pathlib.Path(__file__).parents[2] / "examples" / "embeddings.py")
OFFLINE = {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}

pytestmark = pytest.mark.skipif(importlib.util.find_spec("transformers") is None, reason="needs transformers")

# The example, with Ctrl-C in the middle of a batch. To save seconds, a line's vector is here its own text.
INTERRUPTED = """
import os, runpy, signal, sqlite3, sys, time, numpy

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.argv.pop(0)
job, main = os.getpid(), runpy.run_path(sys.argv[0])["main"]

def embed(texts):
    if "w9 stop" in texts:
        while not sqlite3.connect(sys.argv[2], timeout=60).execute("SELECT 1 FROM lines").fetchone():
            time.sleep(0.01)
        os.kill(job, signal.SIGINT)
        signal.pause()
    return [{"vector": numpy.frombuffer(text.encode(), "uint8"), "was_cut": False} for text in texts]

main.__globals__["Embedder"] = lambda source, device: embed
sys.exit(main())
"""


def sentences(count, longest):
    choose = random.Random(0)
    return [" ".join(choose.choices(WORDS[5:-1], k=choose.randint(1, longest))) for _ in range(count)]


def rows(path):
    with contextlib.closing(sqlite3.connect(path, timeout=60)) as results:
        return results.execute("SELECT * FROM lines ORDER BY number").fetchall()


def problems_of(done):
    return {int(number): text for number, text in re.findall(r"^Line (\d+): (.*)", done.stdout, re.MULTILINE)}


def check_alignment(found, lines, vector_of, *, first=1, without):
    assert [number for number, _, _ in found] == list(range(first, len(lines) + 1))
    assert {number for number, vector, _ in found if vector is None} == without
    for (number, vector, _), line in zip(found, lines[first - 1 :], strict=True):
        if vector is not None:
            words = [word if word in WORDS else "[UNK]" for word in line.split()[:1000]]
            assert np.frombuffer(vector, "float32") == pytest.approx(vector_of(words), abs=1e-4), number


def test_no_line_is_lost_or_misaligned_by_poison_odd_text_or_ctrl_c(tmp_path):
    vector_of = save_bert(tmp_path / "model", positions=32, inner=16)
    lines = sentences(300, 20)
    odd = {2: "", 11: "w9 stop", 13: " \t", 14: "w1\fw2\u2028w3", 15: "w7 w8 " * 500_000, 16: "w1 " * 31}
    for number, text in (odd | {17: "w1 café", 290: "w1 poison"}).items():
        lines[number - 1] = text
    text, results = tmp_path / "lines.txt", tmp_path / "vectors.sqlite"
    text.write_bytes(
        "".join(map(str.__add__, lines, itertools.cycle(["\r\n", "\r", "\r\n", "\n"]))).encode("utf-8-sig")
    )
    command = [EXAMPLE, str(text), str(results), "--model", str(tmp_path / "model")]

    first = run_python(["-c", INTERRUPTED, *command, "--batch", "4"], check=False)
    assert (first.returncode, "Traceback" in first.stderr) == (130, False), describe(first)
    saved = rows(results)
    count = len(saved)
    assert count in (4, 8)
    assert [(vector or b"").decode() for _, vector, _ in saved] == lines[:count]

    done = run_python(command, env=OFFLINE, check=False)
    assert done.returncode == 1, describe(done)
    assert problems_of(done) == {
        15: "too long, so only its start was embedded",
        16: "too long, so only its start was embedded",
        290: "IndexError: index out of range in self",
    }, describe(done)
    assert "Empty lines: 2." in done.stdout
    assert rows(results)[:count] == saved
    check_alignment(rows(results)[count:], lines, vector_of, first=count + 1, without={13, 290})

    text.write_text("another text")
    assert "another text or model" in run_python(command, env=OFFLINE, check=False).stderr


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_text_that_is_not_utf_8_is_refused_before_any_work(tmp_path, encoding):
    text, results = tmp_path / "lines.txt", tmp_path / "vectors.sqlite"
    text.write_text("w1\n" * 10_000 + "café\n", encoding)
    done = run_python([EXAMPLE, str(text), str(results)], env=OFFLINE, check=False)
    assert (done.returncode, "Save it as UTF-8" in done.stderr, results.exists()) == (1, True, False)


@pytest.mark.gpu
def test_on_a_gpu_batches_are_split_to_fit_and_an_assert_costs_one_line(tmp_path):
    vector_of = save_bert(tmp_path / "model", positions=512, inner=16384)  # 64 MiB for each padded line
    lines = sentences(300, 510)  # Several batches, since the guilty line's is run one line at a time.
    lines[289] = "w1 poison"
    text, results = tmp_path / "lines.txt", tmp_path / "vectors.sqlite"
    text.write_text("\n".join(lines))
    options = ["--model", str(tmp_path / "model"), "--batch", "256", "--limit", "1GiB"]
    done = run_python([EXAMPLE, str(text), str(results), *options], real=True, env=OFFLINE, check=False)
    print(describe(done))
    assert {number: text.partition(":")[0] for number, text in problems_of(done).items()} == {
        290: "ContextLost"
    }
    assert re.search(r"batches, [1-9]\d* splits, [12] faults", done.stdout)
    assert "outage" not in done.stderr
    check_alignment(rows(results), lines, vector_of, without={290})
