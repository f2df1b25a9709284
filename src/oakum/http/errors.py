"""The status and the sentence for each error. Its own text may hold paths or stderr, so it is logged."""

import logging
from typing import Any

import msgspec
from starlette.responses import Response

from oakum.core import errors
from oakum.service.errors import RemoteError

JSON = "application/json"

# The first match counts.
_STATUSES = (
    (errors.TooLarge, 413, "The request, or its result, is too large for the model."),
    (errors.Busy, 503, "The model is busy. Try again shortly."),
    (errors.OutOfMemory, 503, "The model has run out of memory. Try again shortly."),
    (errors.Unavailable, 503, "The model is not running. Try again shortly."),
    (errors.DeadlineExceeded, 504, "The model took too long over this request."),
    (errors.ContextLost | errors.WorkerDied, 500, "The model crashed on this request. Do not send it again."),
    (BaseException, 500, "The model failed on this request. The server's log says why."),
)


class Refusal(Exception):
    """Its text is for the client."""

    def __init__(self, status: int, kind: str, text: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(text)
        self.status, self.kind, self.headers = status, kind, headers or {}


def explain(error: BaseException, request_id: str | None) -> tuple[int, bytes, dict[str, str]]:
    """The status, the JSON and the headers."""
    kind = error.kind if isinstance(error, Refusal | RemoteError) else type(error).__name__
    headers: dict[str, str] = {}
    if isinstance(error, Refusal):
        status, text, headers = error.status, str(error), error.headers
    elif isinstance(error, errors.BadRequest):
        status, text = 400, str(error)
    else:
        status, text = next((status, text) for kinds, status, text in _STATUSES if isinstance(error, kinds))
        # Under overload a line for each refusal would only add to the load.
        level = logging.DEBUG if isinstance(error, errors.Busy) else logging.ERROR
        cause = error if status == 500 else None
        logging.getLogger("oakum.http").log(
            level, "%d: %s", status, error, exc_info=cause, extra={"request_id": request_id}
        )
    if status == 503:
        headers = {"retry-after": "1"}
    text = text.encode(errors="backslashreplace").decode()
    body = {"error": text, "kind": kind, "retry": status in (408, 503), "request_id": request_id}
    return status, msgspec.json.encode(body), headers


async def handle_error(request: Any, error: Exception) -> Response:
    """Gives a route of your own, in Starlette or FastAPI, the statuses of ``App``.

    Pass it to ``add_exception_handler``, for ``oakum.OakumError``.
    """
    status, body, headers = explain(error, getattr(error, "request_id", None))
    return Response(body, status, headers, JSON)
