import contextlib
import importlib.util
import os
import pathlib
import random
import re
import signal
import sqlite3
import subprocess
import sys
import time

import numpy as np
import pytest

from examples.tiny_models import WORDS, save_bert
from support import run_python
from support.driver import wait_until
from support.processes import describe, environment

EXAMPLE = str(pathlib.Path(__file__).parents[2] / "examples" / "embeddings.py")
OFFLINE = {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}

pytestmark = pytest.mark.skipif(importlib.util.find_spec("transformers") is None, reason="needs transformers")


def sentences(count, longest):
    choose = random.Random(0)
    return [" ".join(choose.choices(WORDS[5:-1], k=choose.randint(1, longest))) for _ in range(count)]


def rows(path):
    with contextlib.closing(sqlite3.connect(path, timeout=60)) as results:
        return results.execute("SELECT * FROM lines ORDER BY number").fetchall()


def problems_of(done):
    return {int(number): text for number, text in re.findall(r"^Line (\d+): (.*)", done.stdout, re.MULTILINE)}


def check_alignment(path, lines, vector_of, *, without):
    found = rows(path)
    assert [number for number, _, _ in found] == list(range(1, len(lines) + 1))
    assert {number for number, vector, _ in found if vector is None} == without
    for (number, vector, _), line in zip(found, lines, strict=True):
        if vector is not None:
            words = [word if word in WORDS else "[UNK]" for word in line.split()[:1000]]
            assert np.frombuffer(vector, "float32") == pytest.approx(vector_of(words), abs=1e-4), number


def test_no_line_is_lost_or_misaligned_by_poison_odd_text_or_ctrl_c(tmp_path):
    vector_of = save_bert(tmp_path / "model", positions=32, inner=16)
    lines = sentences(3000, 20)
    odd = {2: "", 3: " \t", 4: "w1\rw2\u2028w3", 5: "w7 w8 " * 500_000, 6: "w1 " * 31, 7: "w1 caf\udce9"}
    for number, text in (odd | {2990: "w1 poison"}).items():
        lines[number - 1] = text
    text, results = tmp_path / "lines.txt", tmp_path / "vectors.sqlite"
    text.write_bytes("\r\n".join(lines).encode("utf-8-sig", "surrogateescape"))
    command = [EXAMPLE, str(text), str(results), "--model", str(tmp_path / "model")]

    def has_begun():
        time.sleep(0.02)  # Opening the file a thousand times a second would slow the job.
        with contextlib.suppress(sqlite3.OperationalError):  # There is no table yet.
            return job.poll() is not None or rows(results)

    with (
        environment(env=OFFLINE) as values,
        subprocess.Popen(
            [sys.executable, *command, "--batch", "1"],
            env=values,
            stderr=subprocess.PIPE,
            text=True,
            process_group=0,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job ignores it.
        ) as job,
    ):
        try:
            wait_until(has_begun, timeout=120)
        finally:
            os.killpg(job.pid, signal.SIGINT)
        errors = job.communicate(timeout=60)[1]
    assert (job.returncode, "Traceback" in errors) == (130, False), errors
    assert 0 < len(rows(results)) < len(lines)

    done = run_python(command, env=OFFLINE, check=False)
    assert done.returncode == 1, describe(done)
    assert problems_of(done) == {
        2: "empty",
        3: "empty",
        5: "too long, so only its start was embedded",
        6: "too long, so only its start was embedded",
        7: "embedded without some characters that could not be decoded",
        2990: "IndexError: index out of range in self",
    }, describe(done)
    check_alignment(results, lines, vector_of, without={2, 3, 2990})

    text.write_text("another text")
    assert "another text or model" in run_python(command, env=OFFLINE, check=False).stderr


@pytest.mark.gpu
def test_on_a_gpu_batches_are_split_to_fit_and_an_assert_costs_one_line(tmp_path):
    vector_of = save_bert(tmp_path / "model", positions=512, inner=16384)  # 64 MiB for each padded line
    lines = sentences(66, 510)
    lines[64] = "w1 poison"
    text, results = tmp_path / "lines.txt", tmp_path / "vectors.sqlite"
    text.write_text("\n".join(lines), encoding="utf-16")
    options = ["--model", str(tmp_path / "model"), "--batch", "64", "--limit", "1GiB"]
    done = run_python([EXAMPLE, str(text), str(results), *options], real=True, env=OFFLINE, check=False)
    print(describe(done))
    assert {number: text.partition(":")[0] for number, text in problems_of(done).items()} == {
        65: "ContextLost"
    }
    assert re.search(r"This run: [1-9]\d* splits, 2 faults", done.stdout)
    check_alignment(results, lines, vector_of, without={65})
