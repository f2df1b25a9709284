"""The pytest side of ``@isolated``. ``child.py`` is the other."""

import functools
import marshal
import sys

from support.processes import describe, run_python

SKIPPED = 77
in_child = False


def isolated(function=None, *, gpus=1, memory="256MiB", driver=(), env=None, on=("simulator",), timeout=120):
    """Runs a test's body in a fresh process, once for each of ``on``: "simulator", "gpu" or "none".

    The child loads the test's module again. Parameters and fixtures reach it by pickle, so ``tmp_path`` works
    and ``caplog`` does not. A test that takes ``machine`` is told which of ``on`` it is running on.
    """
    if function is not None:
        return isolated()(function)
    if in_child:
        return lambda test: test

    import inspect

    import pytest

    simulated = {"gpus": gpus, "memory": memory, "driver": driver}
    machines = {"simulator": simulated, "gpu": {"real": True}, "none": {}}
    names = [on] if isinstance(on, str) else list(on)
    if not names or set(names) - set(machines):
        raise ValueError(f"on must hold some of {list(machines)}, not {on!r}.")

    def decorate(test):
        signature = inspect.signature(test)

        @functools.wraps(test)
        def run(**arguments):
            __tracebackhide__ = True
            name = arguments["machine"] if "machine" in signature.parameters else arguments.pop("machine")
            _run(test, arguments, strict=name != "gpu", env=env, timeout=timeout, **machines[name])

        extra = {"machine": inspect.Parameter("machine", inspect.Parameter.KEYWORD_ONLY)}
        run.__signature__ = signature.replace(parameters={**signature.parameters, **extra}.values())
        cases = [pytest.param(name, marks=[pytest.mark.gpu] if name == "gpu" else []) for name in names]
        return pytest.mark.parametrize("machine", cases)(run)

    return decorate


def _run(test, arguments, *, strict, **options):
    __tracebackhide__ = True
    import tempfile

    import cloudpickle
    import pytest

    path = sys.modules[test.__module__].__file__
    job = (test.__module__, path, _compile(path), test.__name__, cloudpickle.dumps(arguments), strict)
    with tempfile.NamedTemporaryFile(prefix="oakum-test-") as file:
        file.write(marshal.dumps(job))
        file.flush()
        done = run_python(["-c", "from support.child import main; main()", file.name], check=False, **options)
    if done.returncode == SKIPPED:
        pytest.skip(done.stdout.splitlines()[-1])
    if done.returncode != 0:
        pytest.fail(describe(done), pytrace=False)
    sys.stdout.write(done.stdout)
    sys.stderr.write(done.stderr)


@functools.cache
def _compile(path):
    """The module with pytest's explaining assertions, less the import that they need only on failure."""
    import ast
    import pathlib

    from _pytest.assertion.rewrite import rewrite_asserts

    source = pathlib.Path(path).read_bytes()
    tree = ast.parse(source, path)
    rewrite_asserts(tree, source, path)
    tree.body = [
        node
        for node in tree.body
        if not (isinstance(node, ast.Import) and node.names[0].asname == "@pytest_ar")
    ]
    return compile(tree, path, "exec", dont_inherit=True)
