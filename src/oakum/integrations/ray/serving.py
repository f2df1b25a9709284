"""``deployment``, for Ray Serve."""

import asyncio
import contextlib
import inspect
import json
import logging
import re
from collections.abc import AsyncIterator, Callable, Iterable
from typing import TYPE_CHECKING, Any, ClassVar

from oakum.core.errors import Busy, DeadlineExceeded, OakumError, TooLarge, Unavailable
from oakum.core.sizes import format_size
from oakum.core.spelling import suggest
from oakum.integrations.ray.hosting import Blueprint, take_blueprint
from oakum.service import settings
from oakum.service.client.client import Client
from oakum.service.client.service import Loader
from oakum.service.health import Health

if TYPE_CHECKING:
    from ray.serve import Deployment

_STATUSES = ((TooLarge, 413), (Busy, 503), (Unavailable, 503), (DeadlineExceeded, 504))
# Serve calls methods of these names for its own ends.
_SERVES_HOOKS = ("reconfigure", "record_routing_stats", "record_autoscaling_stats")
_SERVES_ONGOING_REQUESTS = 5


def deployment(
    load: Loader,
    *,
    num_gpus: float | None = None,
    methods: str | Iterable[str] = (),
    streams: str | Iterable[str] = (),
    **options: Any,
) -> "Deployment":
    """A Ray Serve deployment whose replicas each hold ``Service(load)``::

        classifier = deployment(load, num_replicas=4, standby=1, timeout=10)
        handle = serve.run(classifier.bind())
        labels = handle.remote(batch).result()

    A dead context, a crash or a hang costs that one request, and the replica stays. Its health check fails
    only when its service has.

    ``num_gpus``: for each replica, by default 1. With 0 the service runs on the CPU.
    ``methods``, ``streams``: methods of what ``load`` returns, for the handle to offer. Streams yield.

    Every other option is ``Service``'s, except ``devices``, or else ``serve.deployment``'s.
    """
    from ray import serve

    blueprint = take_blueprint(load, options)
    known = [name for name in inspect.signature(serve.deployment).parameters if not name.startswith("_")]
    for name in options:
        if name not in known:
            advice = suggest(name, [*known, *settings.OPTIONS, "num_gpus"])
            raise ValueError(f"Neither Service nor serve.deployment has a setting {name!r}. {advice}".strip())

    actor = dict(options.get("ray_actor_options") or {})
    if num_gpus is not None and actor.get("num_gpus", num_gpus) != num_gpus:
        raise ValueError(f"num_gpus is {num_gpus}, and {actor['num_gpus']} in ray_actor_options. Give one.")
    actor.setdefault("num_gpus", 1 if num_gpus is None else num_gpus)
    options["ray_actor_options"] = actor
    options.setdefault("name", re.sub(r"\W+", "_", blueprint.name))
    # Serve's own cap would leave some of many workers idle.
    lanes = blueprint.lanes * max(1, int(actor["num_gpus"] or 0))
    options.setdefault("max_ongoing_requests", max(_SERVES_ONGOING_REQUESTS, 2 * lanes))

    members: dict[str, object] = {"blueprint": blueprint, "__module__": __name__}
    members["most_ongoing"] = options["max_ongoing_requests"]
    for option, names, offer in (("methods", methods, _offer_method), ("streams", streams, _offer_stream)):
        for name in _names(option, names):
            if name in members or name in _SERVES_HOOKS or hasattr(Replica, name):
                raise ValueError(f"{option} cannot have {name!r}, since the replica already uses that name.")
            members[name] = offer(name)
    made: Deployment = serve.deployment(**options)(type("OakumReplica", (Replica,), members))
    return made


class Replica:
    blueprint: ClassVar[Blueprint]
    most_ongoing: ClassVar[int]

    def __init__(self) -> None:
        # Serve sends no request until this returns, and reports what it raises.
        self._service = self.blueprint.start()
        page = self._service._look()[1]
        batch = max((rules.batch for rules in page.summary().methods.values()), default=0) if page else 0
        if batch > self.most_ongoing:
            logging.getLogger("oakum").warning(
                "%s takes batches of %d, and Serve sends it only %d requests at once. "
                "Pass max_ongoing_requests=%d.",
                *(self.blueprint.name, batch, self.most_ongoing, 2 * batch),
            )

    async def __call__(self, *args: Any, **kwargs: Any) -> Any:
        from starlette.requests import Request

        if len(args) == 1 and isinstance(args[0], Request):
            return await self._answer_http(args[0])
        return await self._service.acall(*args, **kwargs)

    async def stream(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        async with contextlib.aclosing(self._service.astream(*args, **kwargs)) as items:
            async for item in items:
                yield item

    async def health(self) -> Health:
        return self._service.health()

    async def check_health(self) -> None:
        """A service that is replacing a worker, or is asleep, will answer again sooner than a new replica."""
        health = self._service.health()
        if health.state in ("failed", "closed"):
            cause = f" Its last fault: {health.last_fault.message}" if health.last_fault else ""
            raise Unavailable(f"The service of this replica has {health.state}.{cause}")

    async def __del__(self) -> None:
        """Serve awaits this once the replica has drained, and then gives its GPU to another."""
        if hasattr(self, "_service"):
            await asyncio.to_thread(self._service.close)

    async def _answer_http(self, request: Any) -> Any:
        from starlette.responses import JSONResponse

        try:
            body: Any = await self._read_body(request)
            if (
                request.headers.get("content-type", "").partition(";")[0].strip().lower()
                == "application/json"
            ):
                try:
                    body = json.loads(body)
                except (ValueError, RecursionError) as error:
                    return JSONResponse({"error": "BadRequest", "detail": f"It is not JSON: {error}"}, 400)
            return await self._service.acall(body)
        except OakumError as error:
            status = next((code for kind, code in _STATUSES if isinstance(error, kind)), 500)
            # The message can hold a worker's stderr, which is for the log and not for a stranger.
            _log_failure(error)
            return JSONResponse({"error": type(error).__name__}, status)

    async def _read_body(self, request: Any) -> bytes:
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > self.blueprint.queue_bytes:
                raise TooLarge(f"The body is above queue_bytes, {format_size(self.blueprint.queue_bytes)}.")
        return bytes(body)


def _log_failure(error: OakumError) -> None:
    logging.getLogger("ray.serve").warning("An HTTP request failed. %s: %s", type(error).__name__, error)


def _view(replica: Replica, name: str) -> Client:
    return replica._service.method(name)


def _offer_method(name: str) -> Callable[..., Any]:
    async def call(self: Replica, /, *args: Any, **kwargs: Any) -> Any:
        return await _view(self, name).acall(*args, **kwargs)

    call.__name__ = name
    return call


def _offer_stream(name: str) -> Callable[..., Any]:
    async def stream(self: Replica, /, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        async with contextlib.aclosing(_view(self, name).astream(*args, **kwargs)) as items:
            async for item in items:
                yield item

    stream.__name__ = name
    return stream


def _names(option: str, names: object) -> list[str]:
    listed = names.split(",") if isinstance(names, str) else names
    found = list(listed) if isinstance(listed, Iterable) else [None]
    if not all(isinstance(name, str) and re.fullmatch(r"[^\W\d_]\w*", name.strip()) for name in found):
        raise ValueError(f"{option} must be the names of public methods, not {names!r:.80}.")
    return [str(name).strip() for name in found]
