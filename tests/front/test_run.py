"""``oakum run``."""

import contextlib
import os
import pathlib
import pty
import shlex
import signal
import stat
import subprocess
import sys
import textwrap

import pytest

from oakum.testing.launch import simulator_folder
from support import has_real_gpu
from support.driver import wait_until
from support.processes import environment

RUN = [sys.executable, "-m", "oakum", "run"]
SOURCE = pathlib.Path(__file__).parent / "programs" / "foreign.c"
# With --report it stays as the command's parent. Otherwise it becomes the command.
both_ways = pytest.mark.parametrize("way", [[], ["--report"]], ids=["replaced", "watched"])


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    subprocess.run(["cc", SOURCE, "-ldl", "-o", folder / "loader"], check=True)
    linked = ["-DLINKED", f"-L{simulator_folder()}", "-l:libcuda.so.1", "-Wl,--allow-shlib-undefined"]
    subprocess.run(["cc", SOURCE, *linked, "-ldl", "-o", folder / "linked"], check=True)
    return folder


@pytest.fixture
def launch(programs, tmp_path):
    """Starts ``oakum run`` on one simulated GPU. Afterwards, every folder that it made must go."""
    folders = tmp_path / "folders"
    folders.mkdir()
    search = {"PATH": f"{programs}:{os.environ['PATH']}", "TMPDIR": folders, "XDG_RUNTIME_DIR": None}
    with contextlib.ExitStack() as stack:

        def launch(*arguments, gpus=1, env=None, **options):
            variables = stack.enter_context(environment(gpus=gpus, env=search | (env or {})))
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE) | options
            process = subprocess.Popen([*RUN, *arguments], env=variables, errors="surrogateescape", **pipes)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield launch
    wait_until(lambda: not list(folders.iterdir()))


def finish(process, text=None):
    output, errors = process.communicate(text, timeout=60)
    return process.returncode, output.split(), errors


@pytest.mark.parametrize("mode", [[], ["--adopt"]], ids=["count", "adopt"])
@pytest.mark.parametrize("command", ["loader", "linked", "env DRIVER=libcuda.so loader"])
def test_a_c_program_is_held_to_the_limit_however_it_finds_the_driver(launch, command, mode):
    steps = ["40", "info", "40", "free", "60"]
    outcome = finish(launch("--limit", " 64 mb", *mode, "--", *command.split(), *steps))
    assert outcome == (0, ["0", "24/64", "2", "0", "0"], "")


def test_children_share_the_limit_and_the_dead_stop_counting(launch):
    script = """
        import subprocess as s
        first = s.Popen(["loader", "40", "wait"], stdin=s.PIPE, stdout=s.PIPE)
        first.stdout.readline()
        s.run(["linked", "info", "40", "20"])
        first.kill(), first.wait()
        s.run(["linked", "60"])
    """
    code = "\n".join(line.strip() for line in script.splitlines())
    status, output, errors = finish(launch("--limit=25%", "--report", sys.executable, "-c", code))
    assert (status, output) == (0, ["24/64", "2", "0", "0"])
    title, *rows = errors.splitlines()
    assert title.startswith("oakum run: peak of 60.0 MiB on GPU-")
    assert [row.split() for row in rows] == [["linked", "60.0", "MiB"], ["loader", "40.0", "MiB"]]


def test_a_python_program_that_uses_oakum_shares_the_limit_with_its_libraries(launch):
    code = (
        "from front.common import *; cuda = foreign(); oakum.install(adopt=True);"
        "kept = oakum.allocate('40MiB');"
        "print(take(cuda, 'plain', 40 * MIB)[0], take(cuda, 'plain', 8 * MIB)[0])"
    )
    status, output, errors = finish(launch("--limit=64MiB", "--report", sys.executable, "-c", code))
    assert (status, output) == (0, ["2", "0"]), errors
    assert "cuda-bindings (in the pool)" in errors
    assert "Oakum's pool" in errors


def test_spilling_rescues_a_program_and_says_so(launch):
    status, output, errors = finish(launch("--limit=16MiB", "--spill=64MiB", "loader", "60", "60"))
    assert (status, output) == (0, ["0", "2"])
    assert "host" in errors


@both_ways
def test_arguments_streams_descriptors_and_the_status_pass_through(launch, way, tmp_path):
    arguments = ["--limit", "--", "", "a b", "$HOME", "-h", os.fsdecode(b"caf\xe9")]
    with open(tmp_path / "extra", "w") as extra:
        script = f'printf "[%s]\\n" "$@"; cat; echo oops >&2; echo more >/dev/fd/{extra.fileno()}; exit 42'
        process = launch(*way, "--", "sh", "-c", script, "sh", *arguments, pass_fds=[extra.fileno()])
        output, errors = process.communicate("input", timeout=60)
    assert output == "".join(f"[{argument}]\n" for argument in arguments) + "input"
    assert errors == "oops\n" + "oakum run: no GPU memory was allocated.\n" * len(way)
    assert (process.returncode, (tmp_path / "extra").read_text()) == (42, "more\n")


@both_ways
def test_the_command_inherits_nothing_of_pythons(launch, way):
    script = 'grep -E "^Sig(Ign|Blk)" /proc/self/status; ls /proc/self/fd; echo "${LC_CTYPE-unset}"'
    locale = {"LANG": "C", "LC_ALL": None, "LC_CTYPE": None}
    with environment(env=locale) as variables:
        direct = subprocess.run(["sh", "-c", script], env=variables, capture_output=True, text=True)
    assert finish(launch(*way, "sh", "-c", script, env=locale))[1] == direct.stdout.split()


@both_ways
@pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name
)
def test_a_signal_ends_the_command_and_shows_in_the_status(launch, way, number):
    process = launch(*way, "loader", "8", "wait")
    assert [process.stdout.readline() for _ in range(2)] == ["0\n", "waiting\n"]
    process.send_signal(number)
    assert process.wait(30) == -number
    assert process.stdout.read() == ""  # Its input is still open, so only its death ends this.
    assert ("8.0 MiB" in process.stderr.read()) == (bool(way) and number != signal.SIGKILL)


@both_ways
def test_ctrl_c_reaches_the_command_once(launch, way):
    code = (
        "import signal as s; both = {s.SIGINT, s.SIGUSR1}; s.pthread_sigmask(s.SIG_BLOCK, both)\n"
        "print(flush=True)\n"
        "while (got := s.sigwait(both)) == s.SIGINT: print(got.name, flush=True)"
    )
    keyboard, terminal = pty.openpty()
    process = launch(
        *way, sys.executable, "-c", code, stdin=terminal, preexec_fn=lambda: take_terminal(terminal)
    )
    process.stdout.readline()
    os.write(keyboard, b"\x03")
    assert process.stdout.readline() == "SIGINT\n"
    process.send_signal(signal.SIGUSR1)
    assert (process.stdout.read(), process.wait(30)) == ("", 0)
    os.close(keyboard)
    os.close(terminal)


def take_terminal(terminal):
    import fcntl
    import termios

    os.setsid()
    fcntl.ioctl(terminal, termios.TIOCSCTTY, 0)


def test_the_folder_is_private_and_stays_for_a_child_that_outlives_the_command(launch):
    daemon = shlex.quote("read go; loader 100")
    process = launch(
        "--limit=64MiB", "sh", "-c", f'echo "${{LD_LIBRARY_PATH%%:*}}"; exec 3<&0; sh -c {daemon} <&3 &'
    )
    folder = pathlib.Path(process.stdout.readline().strip())
    assert process.wait(30) == 0
    assert (stat.S_IMODE(folder.stat().st_mode), folder.stat().st_uid) == (0o700, os.getuid())
    # Once a later run's folder has gone, this one's would have too.
    other = pathlib.Path(finish(launch("sh", "-c", 'echo "${LD_LIBRARY_PATH%%:*}"; sleep 0.3'))[1][0])
    wait_until(lambda: not other.exists())
    assert finish(process, "\n")[1] == ["2"]
    wait_until(lambda: not folder.exists())


def test_an_inner_run_sets_its_own_limit(launch):
    assert finish(launch("--limit=128MiB", *RUN, "--limit=32MiB", "loader", "info", "40"))[:2] == (
        0,
        ["32/32", "2"],
    )


def test_with_no_gpu_the_command_runs_as_it_is(launch):
    status, output, errors = finish(launch("--limit=1GiB", "--spill=1GiB", "sh", "-c", "env; exit 3", gpus=0))
    assert (status, errors) == (3, "")
    assert has_real_gpu() or not [line for line in output if line.startswith("OAKUM_")]


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["--limit", "lots", "true"], 2, ["limit", "lots", "512MiB"]),
        (["--limit", "4", "true"], 2, ["limit", "4GiB"]),
        (["--spill=-1GiB", "true"], 2, ["spill", "-1GiB"]),
        (["--limit", "1GiB", "--"], 2, ["name a command"]),
        (["--lmit", "1GiB", "true"], 2, ["--lmit", "--limit SIZE"]),
        (["no-such-program"], 127, ["no-such-program", "PATH"]),
        (["--report", str(SOURCE)], 126, ["foreign.c", "executable"]),
    ],
)
def test_a_mistake_gets_a_message_that_says_what_to_do(launch, arguments, status, words):
    actual, output, errors = finish(launch(*arguments))
    assert (actual, output) == (status, [])
    assert [word for word in words if word not in errors] == []
    assert "Traceback" not in errors


def test_starting_imports_nothing_heavy_and_starts_no_driver(launch):
    errors = finish(
        launch("--limit=50%", "true", env={"PYTHONPROFILEIMPORTTIME": 1, "OAKUM_SIMULATOR_DRIVER": "broken"})
    )[2]
    imported = {line.rpartition("|")[2].strip() for line in errors.splitlines()}
    assert "oakum.cli.run" in imported
    assert imported & {"typer", "rich", "numpy", "logging", "oakum.devices"} == set()


TAKE = """
import sys, oakum
def take(size):
    try:
        return oakum.allocate(size)
    except oakum.OutOfMemory:
        return None
"""


def test_limits_nest_and_each_holds(launch):
    inner = TAKE + "print(*(take(size) is not None for size in sys.argv[1:]))"
    outer = TAKE + textwrap.dedent(f"""
        import subprocess
        held = take("60MiB")
        for limit in ("200MiB", "20MiB"):
            command = [*{RUN!r}, "--limit", limit, "--", sys.executable, "-c", {inner!r}]
            subprocess.run([*command, "50MiB", "30MiB", "18MiB"], check=True)
        oakum.configure(limit="200MiB")
        print(take("50MiB") is not None, oakum.gpu(0).memory().limit >> 20)
    """)
    _, output, errors = finish(launch("--limit", "100MiB", "--", sys.executable, "-c", outer))
    assert output == "False True True False False True False 100".split(), errors  # noqa: SIM905


def test_a_services_limit_and_its_shared_weights_lie_inside_the_runs(launch):
    code = TAKE + textwrap.dedent("""
        from service.models import gpu_array

        def load(device):
            weights, kept = oakum.shared_weights(lambda: gpu_array(device, 20 << 20)), []
            return lambda size, weights=weights: kept.append(take(size)) or kept[-1] is not None

        with oakum.Service(load, limit="500MiB") as service:
            print(service("120MiB"))
        with oakum.Service(load, limit="80MiB") as service:
            mine = take("30MiB")
            print(service("40MiB"), service("30MiB"), take("50MiB") is not None, take("30MiB") is not None)
    """)
    _, output, errors = finish(launch("--limit", "128MiB", "--", sys.executable, "-c", code))
    assert output == ["False", "True", "False", "False", "True"], errors


def test_the_limit_outlives_a_cleaner_of_temporary_files(launch):
    child = TAKE + "print(take('50MiB') is not None, take('30MiB') is not None)"
    code = TAKE + textwrap.dedent(f"""
        import os, shutil, subprocess
        from support.driver import wait_until
        held, folder = take("60MiB"), os.environ["LD_LIBRARY_PATH"].split(":")[0]
        for _ in range(2):
            shutil.rmtree(folder)
            wait_until(lambda: os.path.exists(folder + "/ledger"))
            subprocess.run([sys.executable, "-c", {child!r}], check=True)
    """)
    _, output, errors = finish(launch("--limit", "100MiB", "--", sys.executable, "-c", code))
    assert output == ["False", "True"] * 2, errors
