"""Carries an exception from a worker to its caller."""

import contextlib
import io
import pickle
import sys
import threading
import traceback
from typing import Any

from oakum.core import errors
from oakum.core.classification import summarize
from oakum.service.protocol import PackedError, Problem
from oakum.service.transport import exceptions
from oakum.service.transport.pickling import Pickler, dumps


class RemoteTraceback(Exception):
    """The cause of an error from a worker. Its text is the traceback there."""


class RemoteError(errors.OakumError):
    """Stands in for a worker's exception whose class cannot be had in the caller."""

    kind = "RemoteError"
    """The name of that class."""


def containable() -> type[BaseException]:
    """What to catch around the user's code. In the main thread, the rest may be a signal handler's."""
    return Exception if threading.current_thread() is threading.main_thread() else BaseException


def pack(error: BaseException) -> PackedError:
    text = io.StringIO()
    traceback.print_exception(error, file=text)
    return PackedError(_pickle(error), type(error).__name__, summarize(error), text.getvalue())


def unpack(packed: PackedError, request_id: str | None = None, *, may_import: bool = True) -> BaseException:
    try:
        error = (pickle.Unpickler if may_import else _ImportingNothing)(io.BytesIO(packed.pickled)).load()
    except containable() as obstacle:
        error = RemoteError(packed.summary)
        error.kind = packed.kind
        error.add_note(f"It could not be raised as itself in this process ({summarize(obstacle)}).")
    # Past __setattr__, since some errors are frozen.
    place = f"In the worker, for request {request_id}" if request_id else "In the worker"
    BaseException.__setattr__(error, "__cause__", RemoteTraceback(f"{place}:\n{packed.traceback.rstrip()}"))
    if request_id and (isinstance(error, errors.OakumError) or not hasattr(error, "request_id")):
        vars(error)["request_id"] = request_id
    return error  # type: ignore[no-any-return]


def from_problem(problem: Problem, request_id: str | None, *, may_import: bool = True) -> BaseException:
    error: BaseException = RuntimeError(problem.text)
    if problem.kind != "RuntimeError":
        error = getattr(errors, problem.kind)(problem.text, device=problem.device)
    if request_id:
        vars(error)["request_id"] = request_id
        error.add_note(f"The request's id is {request_id}.")
    if problem.cause is not None:
        # Importing a framework for its error class would hold up the standby's answers for seconds.
        error.__cause__ = unpack(problem.cause, may_import=may_import and problem.kind != "ContextLost")
    return error


class _ImportingNothing(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module not in sys.modules:
            raise ImportError(f"{module} has not been imported")
        return super().find_class(module, name)


def _pickle(error: BaseException) -> bytes:
    with contextlib.suppress(Exception):
        pickled = dumps(error, kind=_ErrorPickler)
        str(pickle.loads(pickled))
        return pickled
    return pickle.dumps(RemoteError(summarize(error)))


class _ErrorPickler(Pickler):
    """An error must arrive, so a field of it that cannot travel becomes its ``repr``."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, BaseException) and not _survives(value):
            return exceptions.by_fields(value, _portable)
        return super().reducer_override(value)


def _survives(error: BaseException) -> bool:
    try:
        copy = pickle.loads(dumps(error))
        return type(copy) is type(error) and str(copy) == str(error)
    except Exception:
        return False


def _portable(value: object) -> object:
    try:
        pickle.loads(dumps(value))
    except Exception:
        return repr(value)
    return value
