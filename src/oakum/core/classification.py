"""What an exception from a GPU library means. It imports no framework."""

import enum
import re
from collections.abc import Iterator

from oakum.core import classification_signs as signs
from oakum.core.errors import ContextLost, OakumError, OutOfMemory
from oakum.core.text import printable

# Compilers put whole programs in their messages. The verdict is at one end or the other.
_READ_FROM_EACH_END = 8000


class Fault(enum.StrEnum):
    """The kinds of failure that call for different responses."""

    out_of_memory = "out_of_memory"
    """The GPU's memory ran out. The context is unharmed."""
    host_memory = "host_memory"
    """The host's memory ran out, pinned or not."""
    context_lost = "context_lost"
    """A kernel faulted, and nothing in this process can use that GPU again."""
    suspect = "suspect"
    """A CUDA error that a dead context can cause, and so can a harmless mistake."""
    other = "other"
    """Not a matter of memory or of CUDA."""


_GRAVEST_FIRST = (Fault.context_lost, Fault.host_memory, Fault.out_of_memory, Fault.suspect, Fault.other)


def classify(error: BaseException) -> Fault:
    """The gravest fault among ``error`` and its causes.

    Each library words out-of-memory differently, and some word a dead context much the same::

        except Exception as error:
            if oakum.classify(error) != "out_of_memory":
                raise

    It follows ``raise ... from`` and exception groups. An error that merely happened while another was being
    handled is judged alone, unless it is a CUDA error too.
    """
    if not isinstance(error, BaseException):
        raise TypeError(f"classify needs an exception, not {error!r}.")
    return min((fault for _, fault in _judged_chain(error)), key=_GRAVEST_FIRST.index)


def may_hide_out_of_memory(error: BaseException) -> bool:
    """Whether this is one of the vague errors that cuBLAS and cuDNN also give on a full card."""
    return any(re.search(signs.VAGUE, _text(link)) for link, _ in _judged_chain(error))


def needed_bytes(error: BaseException) -> int | None:
    """The size of the allocation that failed, if the library said."""
    for link, _ in _judged_chain(error):
        if found := re.search(signs.NEEDED, _text(link)):
            power = "bkmgtpe".index(found["unit"][0].lower()) if found["unit"] else 0
            return int(float(found["number"].replace(",", "")) * 1024**power)
    return None


def summarize(error: BaseException) -> str:
    """The error's type and the start of its message, as one printable line."""
    line = _text(error).strip().partition("\n")[0]
    line = printable(line[:200])
    return f"{type(error).__name__}: {line}" if line else type(error).__name__


def _judged_chain(error: BaseException) -> Iterator[tuple[BaseException, Fault]]:
    pending, seen = [error], set()
    while pending:
        link = pending.pop()
        if id(link) in seen:
            continue
        seen.add(id(link))
        fault = _judge(link)
        yield link, fault
        if isinstance(link, OakumError) or not isinstance(link, Exception | BaseExceptionGroup):
            continue  # Ours have been judged once already, and Ctrl-C stays Ctrl-C.
        if isinstance(link, BaseExceptionGroup):
            pending.extend(link.exceptions)
        if link.__cause__ is not None:
            pending.append(link.__cause__)
        elif fault is Fault.suspect and link.__context__ is not None and not link.__suppress_context__:
            pending.append(link.__context__)


def _judge(error: BaseException) -> Fault:
    if isinstance(error, OutOfMemory):
        return Fault.host_memory if error.device == "cpu" else Fault.out_of_memory
    if isinstance(error, ContextLost):
        return Fault.context_lost
    if isinstance(error, OakumError) or not isinstance(error, Exception):
        return Fault.other

    # Each class as (package, name), so that a library can move it between its modules.
    classes = {(str(kind.__module__).partition(".")[0], kind.__name__) for kind in type(error).__mro__}
    text = _text(error)
    from_library = any(package in signs.LIBRARIES for package, _ in classes)
    if isinstance(error, signs.EVERYDAY_ERRORS) and not from_library and not re.match(signs.XLA_STATUS, text):
        return Fault.other

    code = _code(error, classes, text)
    if code in signs.FATAL_CODES or re.search(signs.FATAL, text):
        return Fault.context_lost
    if classes & signs.ALLOCATOR_ERRORS:
        return Fault.host_memory if re.search(signs.HOST_ALLOCATOR, text) else Fault.out_of_memory
    if re.search(signs.HOST_MEMORY, text):
        return Fault.host_memory
    if re.search(signs.NOT_MEMORY, text):
        return Fault.other
    if code == signs.OUT_OF_MEMORY_CODE or re.search(signs.CUDA_MEMORY, text):
        return Fault.host_memory if _was_pinning(error, text) else Fault.out_of_memory
    if re.search(signs.LIBRARY_MEMORY, text) or (from_library and re.search(signs.PLAIN_MEMORY, text)):
        return Fault.host_memory if re.search(signs.HOST_ALLOCATOR, text) else Fault.out_of_memory
    if code or re.search(signs.ANY_CUDA, text) or re.search(signs.VAGUE, text):
        return Fault.suspect
    if isinstance(error, MemoryError) or re.search(signs.BAD_ALLOC, text):
        return Fault.host_memory
    return Fault.other


def _text(error: BaseException) -> str:
    try:
        # By default several arguments print as a tuple, whose quotes would hide a library's words.
        in_parts = len(error.args) > 1 and type(error).__str__ is BaseException.__str__
        text = " ".join(part for part in error.args if isinstance(part, str)) if in_parts else str(error)
    except Exception:  # A broken __str__ must not replace the error that is being judged.
        return ""
    if len(text) > 2 * _READ_FROM_EACH_END:
        return f"{text[:_READ_FROM_EACH_END]}\n{text[-_READ_FROM_EACH_END:]}"
    return text


def _code(error: BaseException, classes: set[tuple[str, str]], text: str) -> int | None:
    """The driver's or the runtime's code. They share one numbering, which cuBLAS and the rest do not."""
    for kind in classes & signs.CODE_ATTRIBUTES.keys():
        if isinstance(code := getattr(error, signs.CODE_ATTRIBUTES[kind], None), int):
            return code
    found = re.search(signs.CODE, text)
    return int(found[found.lastindex or 0]) if found else None


def _was_pinning(error: BaseException, text: str) -> bool:
    """CUDA has one code for GPU and pinned memory, so only the call that failed tells them apart."""
    import traceback

    if re.search(signs.PINNING, text):
        return True
    frames = traceback.extract_tb(error.__traceback__, limit=-4)
    if any(re.search(signs.PINNING_FRAME, frame.name) for frame in frames):
        return True
    return bool(frames and re.search(signs.PINNING_LINE, frames[-1].line or ""))
