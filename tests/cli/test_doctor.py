"""``oakum doctor``."""

import json

import pytest

from oakum.frameworks.packages import Package, advice
from support import run_python


def doctor(*options, **machine):
    done = run_python(["-m", "oakum", "doctor", *options], **machine)
    assert done.stderr == ""
    return json.loads(done.stdout) if "--json" in options else done.stdout


def test_a_machine_with_no_gpu_is_healthy_and_told_how_to_get_one():
    findings = doctor("--json")
    assert (findings["gpus"], findings["default_device"]) == ([], "cpu")
    assert {"NumPy", "PyTorch"} <= {package["framework"] for package in findings["frameworks"]}
    [line] = findings["advice"]
    assert line.startswith("Work runs on the CPU, because")
    assert line in doctor()


def test_each_gpu_is_listed_with_its_memory_and_features():
    machine = {"gpus": 2, "memory": "80GiB", "env": {"COLUMNS": 200}}
    cards = doctor("--json", **machine)["gpus"]
    assert [(card["device"], card["total"], card["free"], card["virtual_memory"]) for card in cards] == [
        (device, 80 << 30, 80 << 30, True) for device in ("cuda:0", "cuda:1")
    ]
    assert doctor(**machine).count(f"{cards[0]['name']}, 80.0 GiB (80.0 GiB free)") == 2


@pytest.mark.parametrize(
    ("machine", "lines"),
    [
        ({"driver": ["broken"]}, ["failed to start", "reboot"]),
        ({"driver": ["old", "no-vmm"]}, ["12.5 or later", "naive pool"]),
        ({"env": {"CUDA_VISIBLE_DEVICES": ""}}, ["Unset CUDA_VISIBLE_DEVICES"]),
        ({"env": {"OAKUM_DEVICE": "[red]gpu[/red]"}}, ["OAKUM_DEVICE", "[red]gpu[/red]"]),
        ({"env": {"OAKUM_DEVICE": "cuda:3"}}, ["OAKUM_DEVICE", "only cuda:0"]),
        ({"env": {"OAKUM_LIMIT": "lots"}}, ["OAKUM_LIMIT", "lots"]),
    ],
)
def test_each_problem_comes_with_what_to_do(machine, lines):
    output = doctor(gpus=1, **machine)
    assert [line for line in lines if line not in output] == [], output


@pytest.mark.parametrize(
    ("installed", "lines"),
    [
        ([("CuPy", "cupy-cuda12x", "14.2.0"), ("PyTorch", "torch", "2.11.0+cu128")], []),
        ([], ['pip install "cupy-cuda12x[ctk]"']),
        ([("CuPy", "cupy-cuda13x", "14.2.0")], ["built for CUDA 13, and the driver supports CUDA 12"]),
        ([("CuPy", "cupy", "14.2.0"), ("CuPy", "cupy-cuda12x", "14.2.0")], ["uninstall cupy cupy-cuda12x"]),
        ([("CuPy", "cupy", "14.2.0"), ("PyTorch", "torch", "2.13.0+cpu")], ["CPU only"]),
        ([("CuPy", "cupy", "14.2.0"), ("JAX", "jax", "0.11.0")], ["jax[cuda12]"]),
    ],
)
def test_packages_that_cannot_use_the_gpu_are_named(installed, lines):
    found = advice([Package(*package) for package in installed], driver_version=12080)
    assert all(part in line for part, line in zip(lines, found, strict=True)), found


@pytest.mark.gpu
def test_a_real_gpu_is_described():
    print(doctor(real=True))
    findings = doctor("--json", real=True)
    assert findings["default_device"] == "cuda:0"
    assert findings["gpus"][0]["total"] > 1 << 30
    assert findings["gpus"][0]["uuid"].startswith(("GPU-", "MIG-"))
