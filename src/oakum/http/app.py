"""The routes."""

import asyncio
import contextlib
import itertools
import os
import re
from collections.abc import Iterable
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from starlette.types import Receive, Scope, Send

from oakum import __version__
from oakum.core.errors import BadRequest
from oakum.core.sizes import parse_size
from oakum.http import access, bodies, inference, openapi
from oakum.http.errors import Refusal, explain
from oakum.http.exchange import Disconnected, Exchange
from oakum.http.model import Model
from oakum.integrations.prometheus import Collector
from oakum.service import tracing
from oakum.service.client.client import Client, read_id
from oakum.service.protocol import MOST_PRIORITY, Extras
from oakum.service.times import seconds

TOKEN_VARIABLE = "OAKUM_HTTP_TOKEN"

_PROBES = {"/ready": "ready", "/live": "live", "/v2/health/ready": "ready", "/v2/health/live": "live"}
_MODEL = re.compile(r"/v2/models/(?P<name>[^/]+)(?:/versions/(?P<version>[^/]+))?(?:/(?P<verb>ready|infer))?")
_TRACE_HEADERS = (b"traceparent", b"tracestate", b"baggage")


class App:
    """An ASGI app over a ``Service`` or any other ``Client``, with the routes of ``oakum serve --http``::

        app = FastAPI()
        app.mount("/model", oakum.http.App(oakum.connect("model.sock")))

    ``name``: the model's, under ``/v2``. By default its module's.
    ``expose``: the methods that can be reached, besides the callable itself.
    ``token``: what clients must send as a bearer token. By default ``OAKUM_HTTP_TOKEN``, if that is set.
    ``any_host``: with no token, lets a request to loopback name any host, as one from a proxy does.
    ``max_body``, ``body_timeout``: a body's greatest size, and the seconds in which it must arrive.
    """

    def __init__(
        self,
        client: Client[..., Any],
        *,
        name: str | None = None,
        expose: str | Iterable[str] = (),
        token: str | None = None,
        any_host: bool = False,
        max_body: int | str = "64MiB",
        body_timeout: float | None = 30,
    ) -> None:
        if not isinstance(client, Client):
            raise TypeError(f"App needs a Service, or what connect returns, not {client!r:.80}.")
        if name is not None and not re.fullmatch(r"[\w.-]+", name := name.strip()):
            raise ValueError(f"name may have letters, digits, dots and dashes, not {name!r:.80}.")
        if token is not None and not token.strip():
            raise ValueError("token is empty.")
        methods = filter(str.strip, expose.split(",")) if isinstance(expose, str) else expose
        self._client, self._model = client, Model(client, name, methods)
        self._token, self._any_host = (token or os.environ.get(TOKEN_VARIABLE, "")).strip() or None, any_host
        self._max_body, self._body_timeout = (
            parse_size("max_body", max_body),
            seconds("body_timeout", body_timeout),
        )
        self._registry: CollectorRegistry | None = None
        self._ids = itertools.count(int.from_bytes(os.urandom(6)))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            for _ in ("startup", "shutdown"):
                await send({"type": f"{(await receive())['type']}.complete"})
            return
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        exchange = Exchange(scope, receive, send)
        try:
            await self._route(exchange)
        except Disconnected:
            pass
        except BaseException as error:
            # A handler may raise anything, but only a worker's errors have a request's id.
            if not (isinstance(error, Exception) or hasattr(error, "request_id")):
                raise
            status, body, headers = explain(error, exchange.request_id)
            if exchange.has_begun:
                await exchange.write(b"event: error\ndata: %b\n\n" % body, is_last=True)
            else:
                await exchange.respond(body, status=status, headers=headers)

    async def _route(self, exchange: Exchange) -> None:
        path = exchange.path
        if path in _PROBES:
            _require(exchange, "GET")
            return await self._probe(exchange, _PROBES[path])
        # With the pid, since the app may have been made before a fork.
        exchange.request_id = f"{os.getpid():x}-{next(self._ids):x}"
        access.check(exchange, self._token, any_host=self._any_host)
        if given := exchange.header(b"x-request-id"):
            exchange.request_id = _read_id(given.encode("latin-1").decode(errors="backslashreplace"))
        if path == "/call" or path.startswith("/call/"):
            _require(exchange, "POST")
            await self._call(exchange, path[len("/call/") :])
        elif found := _MODEL.fullmatch(path):
            _require(exchange, "POST" if found["verb"] == "infer" else "GET")
            await self._serve_model(exchange, **found.groupdict())
        elif path in ("/v2", "/metrics", "/openapi.json", "/docs"):
            _require(exchange, "GET")
            await exchange.respond(*await self._describe(exchange))
        else:
            raise Refusal(404, "NotFound", "There is no such route. POST to /call, or see /docs.")

    async def _call(self, exchange: Exchange, route: str) -> None:
        extras = _extras(exchange, _read_priority(exchange.header(b"oakum-priority")))
        body = await exchange.read(self._max_body, self._body_timeout)
        with exchange.until_disconnected():
            is_stream = await self._model.find(route)
            args, kwargs = await bodies.read_arguments(body, exchange.header(b"content-type"))
            extras.is_form = exchange.header(b"content-type").lower().startswith(bodies.FORM)
            view = self._model.view(route, extras)
            if is_stream:
                await _stream(exchange, view.astream(*args, **kwargs))
            else:
                result = await view.acall(*args, **kwargs)
        await (
            exchange.write(b"", is_last=True) if is_stream else exchange.respond(*bodies.write_result(result))
        )

    async def _serve_model(
        self, exchange: Exchange, name: str, version: str | None, verb: str | None
    ) -> None:
        """A method is a model of its own, such as ``model.rank``."""
        model, own = self._model, await self._model.name()
        if name != own and not name.startswith(f"{own}."):
            raise Refusal(404, "NotFound", f"There is no such model. This server has {own}.")
        route = name[len(own) + 1 :]
        if verb == "ready" and not (health := await model.health()).ok:
            return await exchange.respond(
                bodies.write_json({"name": name, "ready": False, "state": health.state}), status=503
            )
        is_stream = await model.find(route)
        if version not in (None, str(model.version)):
            raise Refusal(
                404, "NotFound", f"There is no such version. The one that serves is {model.version}."
            )
        if verb == "ready":
            await exchange.respond(bodies.write_json({"name": name, "ready": True}))
        elif verb is None:
            found = (await model.describe())[route]
            metadata: dict[str, Any] = {"name": name, "versions": [str(model.version)], "platform": "oakum"}
            for side in ("inputs", "outputs"):
                metadata[side] = [
                    {"name": tensor, "datatype": inference.datatype_of(dtype), "shape": shape}
                    for tensor, (dtype, shape) in found.get(side, {}).items()
                ]
            await exchange.respond(bodies.write_json(metadata))
        elif is_stream:
            raise BadRequest("This method yields its results, so call it at /call.")
        else:
            await self._infer(exchange, name, route)

    async def _infer(self, exchange: Exchange, name: str, route: str) -> None:
        body = await exchange.read(self._max_body, self._body_timeout)
        request, arrays = inference.read(body, exchange.header(inference.HEADER_LENGTH.encode()))
        if request.id and request.id.strip() and not exchange.header(b"x-request-id"):
            exchange.request_id = _read_id(request.id)
        extras = _extras(exchange, request.priority or _read_priority(exchange.header(b"oakum-priority")))
        with exchange.until_disconnected():
            result = await self._model.view(route, extras, request.parameters.timeout / 1e6).acall(**arrays)
        envelope = {"model_name": name, "model_version": str(self._model.version)}
        body, kind, headers = inference.write(
            request, result, envelope | ({"id": request.id} if request.id else {})
        )
        await exchange.respond(body, kind, headers=headers)

    async def _probe(self, exchange: Exchange, probe: str) -> None:
        health = await self._model.health()
        passes = health.ok if probe == "ready" else health.state not in ("failed", "closed")
        await exchange.respond(
            bodies.write_json({probe: passes, "state": health.state}), status=200 if passes else 503
        )

    async def _describe(self, exchange: Exchange) -> tuple[bytes, str]:
        model = self._model
        if exchange.path == "/v2":
            return bodies.write_result(
                {"name": "oakum", "version": __version__, "extensions": ["binary_tensor_data"]}
            )
        if exchange.path == "/metrics":
            if self._registry is None:
                self._registry = CollectorRegistry()
                self._registry.register(Collector(self._client, memory=False))
            return await asyncio.to_thread(generate_latest, self._registry), CONTENT_TYPE_LATEST
        methods, root = await model.describe(), exchange.scope.get("root_path", "")
        document = openapi.describe(
            await model.name(), model.version, methods, await model.yields(), root, bool(self._token)
        )
        if exchange.path == "/docs":
            return openapi.page(document).encode(), "text/html; charset=utf-8"
        return bodies.write_result(document)


async def _stream(exchange: Exchange, stream: Any) -> None:
    """The response begins only with the first item, so that an error before that has its status."""
    async with stream:
        async for item in stream:
            event = b"data: %b\n\n" % bodies.write_json(item)
            await _begin_events(exchange)
            await exchange.write(event)
    await _begin_events(exchange)


async def _begin_events(exchange: Exchange) -> None:
    if not exchange.has_begun:
        await exchange.begin(
            "text/event-stream", 200, {"cache-control": "no-cache", "x-accel-buffering": "no"}
        )


def _require(exchange: Exchange, method: str) -> None:
    if exchange.scope["method"].replace("HEAD", "GET") != method:
        raise Refusal(405, "MethodNotAllowed", f"Use {method} here.", {"allow": method})


def _extras(exchange: Exchange, priority: int) -> Extras:
    """A span that is open around this app, as under instrumentation, is nearer than the headers'."""
    trace = tracing.read()
    if trace is None and exchange.header(_TRACE_HEADERS[0]):
        trace = tracing.within_bounds(
            {name.decode(): value for name in _TRACE_HEADERS if (value := exchange.header(name))}
        )
    return Extras(exchange.request_id, priority, None, trace, is_plain=True)


def _read_id(text: str) -> str | None:
    try:
        return read_id(text)
    except ValueError as error:
        raise BadRequest(str(error)) from None


def _read_priority(text: str) -> int:
    if not text:
        return 0
    with contextlib.suppress(ValueError):
        if abs(priority := int(text)) <= MOST_PRIORITY:
            return priority
    raise BadRequest(f"Oakum-Priority must be a whole number from -{MOST_PRIORITY} to {MOST_PRIORITY}.")
