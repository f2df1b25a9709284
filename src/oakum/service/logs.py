"""A worker's output and log records.

Records go to the handlers of the worker and to those of the caller, as if they were one process.
"""

import contextlib
import logging
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from oakum.service.current import scope
from oakum.service.protocol import Plan

_is_enabled_here = logging.Logger.isEnabledFor
_PLAIN = (str, int, float, bool, bytes, type(None))


class Output(NamedTuple):
    stream: str
    text: str


class Log(NamedTuple):
    fields: dict[str, Any]
    handled: list[tuple[str, list[str]]]
    """The loggers that it reached in the worker, each with its handlers there."""
    was_lowered: bool
    """Only a level that the worker's own code has set lets it through."""


class LogSettings(NamedTuple):
    levels: dict[str, int]
    has_handlers: bool
    """Whether the caller's root logger has any."""


def make(logger: str, level: int, text: str) -> Log:
    fields = {"name": logger, "levelno": level, "levelname": logging.getLevelName(level), "msg": text}
    return Log(fields, [(logging.getLogger().name, [])], False)


def write(output: Output) -> None:
    """In the caller."""
    stream = getattr(sys, output.stream)  # Looked up each time, since notebooks and tests replace it.
    with contextlib.suppress(AttributeError, OSError, ValueError):  # It is absent, broken or closed.
        encoding = getattr(stream, "encoding", None) or "utf-8"
        stream.write(output.text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()


def read_settings() -> LogSettings:
    loggers = {"": logging.getLogger(), **logging.Logger.manager.loggerDict.copy()}
    levels = {
        name: each.level
        for name, each in loggers.items()
        if isinstance(each, logging.Logger) and (each.level or not name)
    }
    return LogSettings(levels, bool(logging.getLogger().handlers))


class Levels:
    """In a client: its loggers that want more than a service's workers would send."""

    def __init__(self) -> None:
        self._known: tuple[Plan | None, dict[str, int] | None] = None, None
        self._mark: object = None

    def lowered(self, plan: Plan | None) -> dict[str, int] | None:
        # Setting any level empties this cache, which is the only sign of it that is cheap to look for.
        cache = logging.root._cache  # type: ignore[attr-defined]
        if cache.get(Levels, False) is not self._mark or plan is not self._known[0]:
            self._mark = cache.setdefault(Levels, object())
            own, first = read_settings().levels, plan.levels if plan else {"": logging.WARNING}
            self._known = (
                plan,
                {name: level for name, level in own.items() if level < _level_in(first, name)} or None,
            )
        return self._known[1]


def follow_callers(settings: LogSettings) -> None:
    """In a worker. From now on a request's records are also made if its caller's levels want them."""

    def is_enabled(logger: logging.Logger, level: int) -> bool:
        if _is_enabled_here(logger, level):
            return True
        requests = scope.get().requests
        if (
            len(requests) != 1
            or not (levels := requests[0].levels)
            or logger.disabled
            or level <= logger.manager.disable
        ):
            return False
        each: logging.Logger | None = logger
        while each is not None:
            if (name := each.name if each.parent else "") in levels:
                return level >= levels[name]
            if each.level not in (logging.NOTSET, settings.levels.get(name)):  # The model's own choice.
                break
            each = each.parent
        return False

    logging.Logger.isEnabledFor = is_enabled  # type: ignore[assignment, method-assign]


def forward(settings: LogSettings, send: Callable[[Log], bool]) -> None:
    """In a worker. It adds no handler of its own, which would make ``basicConfig`` do nothing.

    ``send`` returns False where there is no way to the caller.
    """
    for name, level in settings.levels.items():
        logging.getLogger(name).setLevel(level)
    if settings.has_handlers:  # So that basicConfig does nothing here, just as it would in the caller.
        logging.getLogger().addHandler(_CallersHandlers())
    call_handlers, formatter = logging.Logger.callHandlers, logging.Formatter()

    def call_both(logger: logging.Logger, record: logging.LogRecord) -> None:
        if (record.name, record.module) == ("oakum", "events"):
            return  # The caller logs the event itself.
        if requests := scope.get().requests:
            vars(record).setdefault("request_id", ",".join(request.id for request in requests))
        # A record that only its caller wants is not for the handlers here.
        is_for_caller = logger.isEnabledFor(record.levelno) and not _is_enabled_here(logger, record.levelno)
        handled = [(each.name, [] if is_for_caller else _describe_all(each)) for each in _chain(logger)]
        has_handlers = any(handlers for _, handlers in handled)
        if has_handlers:
            call_handlers(logger, record)
        try:
            text = formatter.format(record)  # This also fills in the message, and the traceback's text.
            fields = {name: _plain(value) for name, value in vars(record).items() if name != "args"}
        except Exception:
            logging.Handler().handleError(record)
            return
        fields.update(msg=record.message, args=None, exc_info=None)
        was_lowered = not is_for_caller and record.levelno < _level_in(settings.levels, logger.name)
        if not send(Log(fields, handled, was_lowered)) and not has_handlers:
            print(text, file=sys.stderr)

    logging.Logger.callHandlers = call_both  # type: ignore[assignment, method-assign]


def deliver(log: Log) -> None:
    """In the caller. A handler that both processes have, as after importing one module, writes once."""
    record = logging.makeLogRecord(log.fields)
    logger, in_worker = logging.getLogger(record.name), dict(log.handled)
    is_wanted = logger.isEnabledFor(record.levelno) or (log.was_lowered and not logger.disabled)
    if not (is_wanted and (passed := logger.filter(record))):
        return
    record = passed if isinstance(passed, logging.LogRecord) else record
    has_handlers = any(in_worker.values())
    reaches_root = logging.getLogger().name in in_worker
    for each in _chain(logger):
        if each.name not in in_worker and not reaches_root:
            break
        for handler in each.handlers:
            has_handlers = True
            if record.levelno >= handler.level and _describe(handler) not in in_worker.get(each.name, ()):
                handler.handle(record)
    if not has_handlers and logging.lastResort and record.levelno >= logging.lastResort.level:
        logging.lastResort.handle(record)


class _CallersHandlers(logging.NullHandler):
    pass


def _chain(logger: logging.Logger | None) -> Iterator[logging.Logger]:
    while logger is not None:
        yield logger
        logger = logger.parent if logger.propagate else None


def _describe_all(logger: logging.Logger) -> list[str]:
    return [_describe(each) for each in logger.handlers if not isinstance(each, _CallersHandlers)]


def _describe(handler: logging.Handler) -> str:
    """The same for two handlers that write to the same place."""
    stream = getattr(handler, "stream", None)
    is_terminal = any(stream is each for each in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__))
    place = getattr(handler, "baseFilename", None) or ("" if is_terminal else id(handler))
    return f"{type(handler).__qualname__} {place}"


def _level_in(levels: dict[str, int], name: str) -> int:
    while name not in levels:
        name = name.rpartition(".")[0]
    return levels[name]


def _plain(value: Any, depth: int = 4) -> object:
    """The caller must import nothing to read these."""
    if type(value) in _PLAIN:
        return value
    if depth and type(value) in (list, tuple):
        return type(value)(_plain(item, depth - 1) for item in value)
    if depth and type(value) is dict:
        return {_plain(key, depth - 1): _plain(item, depth - 1) for key, item in value.items()}
    return str(value)
