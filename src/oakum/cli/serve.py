"""``oakum serve``: its flags."""

import json
import re
from collections.abc import Callable
from typing import Annotated, Any

import typer

from oakum.cli.flags import read_level, read_seconds
from oakum.core.errors import OakumError
from oakum.memory import demands

_TIMES = ("timeout", "load_timeout", "wait")
_LISTS = ("devices", "preload", "fallback", "split", "expose")
_OWN = (
    "load",
    "socket",
    "drain_timeout",
    "metrics_port",
    "metrics_host",
    "record",
    "arg",
    "log_level",
    "http",
)
_OF_HTTP = ("http_workers", "expose", "name", "max_body", "body_timeout", "no_auth")


def _flag(panel: str, metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, rich_help_panel=panel, show_default=False)


def _service(metavar: str, text: str) -> Any:
    return _flag("Service", metavar, text)


def _http(metavar: str, text: str) -> Any:
    return _flag("HTTP", metavar, text)


def _guard(metavar: str, text: str) -> Any:
    return _flag("Guard", metavar, text)


def _memory(metavar: str, text: str) -> Any:
    return _flag("Memory", metavar, text)


def serve(
    context: typer.Context,
    load: Annotated[str, typer.Argument(metavar="MODULE:LOAD", help="The function that loads the model.")],
    socket: Annotated[
        str | None, typer.Option(metavar="PATH", help="A Unix socket, for oakum.connect.")
    ] = None,
    http: Annotated[
        str | None, _http("[HOST:]PORT", "Serve HTTP there. The host is 127.0.0.1 by default.")
    ] = None,
    http_workers: Annotated[int | None, _http("N", "Processes that speak HTTP: 1.")] = None,
    expose: Annotated[
        list[str] | None, _http("LIST", "Methods to serve, besides the callable itself.")
    ] = None,
    name: Annotated[str | None, _http("NAME", "The model's name under /v2: its module's.")] = None,
    max_body: Annotated[str | None, _http("SIZE", "The largest body: 64MiB.")] = None,
    body_timeout: Annotated[str | None, _http("TIME", "How long a body may take to arrive: 30.")] = None,
    no_auth: Annotated[
        bool, typer.Option("--no-auth", help="Serve any host with no token.", rich_help_panel="HTTP")
    ] = False,
    drain_timeout: Annotated[
        str, typer.Option(metavar="TIME", help="How long requests get to finish after SIGTERM.")
    ] = "25",
    metrics_port: Annotated[
        int | None,
        typer.Option(metavar="PORT", min=0, max=65535, help="Serve /metrics, /ready and /live there."),
    ] = None,
    metrics_host: Annotated[str, typer.Option(metavar="HOST", help="Their address.")] = "127.0.0.1",
    record: Annotated[str | None, typer.Option(metavar="PATH", help="Write a timeline there.")] = None,
    log_level: Annotated[str, typer.Option(metavar="LEVEL", help="debug, info, warning or error.")] = "info",
    arg: Annotated[
        list[str] | None, _service("NAME=VALUE", "An argument for load, after the device.")
    ] = None,
    devices: Annotated[list[str] | None, _service("LIST", "Such as cuda:0,cuda:1, or all.")] = None,
    workers: Annotated[int | None, _service("N", "Processes that serve on each device: 1.")] = None,
    standby: Annotated[int | None, _service("N", "Loaded spares on each device: 0.")] = None,
    concurrency: Annotated[int | None, _service("N", "Requests at once in each worker: 1.")] = None,
    warmup: Annotated[
        str | None, _service("JSON", "A list of arguments for each new worker, or MODULE:FUNCTION.")
    ] = None,
    timeout: Annotated[str, _service("TIME", "How long a request may run: 5m.")] = "5m",
    load_timeout: Annotated[str | None, _service("TIME", "How long loading may take: 600.")] = None,
    idle: Annotated[
        str | None, _service("TIME", "Leave the GPU after so long with no request, or `needed`.")
    ] = None,
    queue: Annotated[int | None, _service("N", "Requests that may wait, from all clients: 1024.")] = None,
    queue_bytes: Annotated[str | None, _service("SIZE", "Their size, and that of a result: 1GiB.")] = None,
    max_requests: Annotated[int | None, _service("N", "Replace a worker after so many.")] = None,
    max_host_memory: Annotated[str | None, _service("SIZE", "Replace a worker that has more.")] = None,
    cpu_load: Annotated[str | None, _service("MODULE:LOAD", "The loader for CPU workers.")] = None,
    preload: Annotated[list[str] | None, _service("LIST", "Modules to import before workers fork.")] = None,
    fallback: Annotated[
        list[str] | None, _guard("LIST", "out_of_memory, busy, context_lost, or all.")
    ] = None,
    wait: Annotated[str | None, _guard("TIME", "How long a request may queue.")] = None,
    slots: Annotated[int | None, _guard("N", "Requests at once on a GPU.")] = None,
    cpu_slots: Annotated[int | None, _guard("N", "CPU workers for a GPU service.")] = None,
    split: Annotated[list[str] | None, _guard("LIST", "Parameters to halve after out-of-memory.")] = None,
    retry: Annotated[bool, _guard("", "Run a request again after out-of-memory.")] = True,
    limit: Annotated[str | None, _memory("SIZE", "The most for the whole service on each GPU.")] = None,
    spill: Annotated[str | None, _memory("SIZE", "Host memory that may stand in for the GPU's.")] = None,
    pool: Annotated[str | None, _memory("KIND", "paged, naive, round or none.")] = None,
    reserve: Annotated[str | None, _memory("SIZE", "Free memory below which caches are emptied.")] = None,
    page_size: Annotated[str | None, _memory("SIZE", "For the naive and round pools.")] = None,
    large_round_size: Annotated[str | None, _memory("SIZE", "For the naive and round pools.")] = None,
    round_cutoff: Annotated[int | None, _memory("N", "For the round pool.")] = None,
) -> None:
    """Run one Service for other programs, which call it over HTTP or through oakum.connect(PATH)."""
    from oakum.cli import logs, serving
    from oakum.service.address import read_path

    flags = {
        name: ",".join(value) if name in _LISTS else value
        for name, value in context.params.items()
        if value not in (None, (), []) and name not in _OWN
    }
    metrics = None if metrics_port is None else (metrics_host, metrics_port)
    try:
        patience = read_seconds("drain_timeout", drain_timeout)
        logs.start(read_level(log_level))
        of_http = {name: value for name in _OF_HTTP if (value := flags.pop(name, False)) is not False}
        if http is None and (of_http or socket is None):
            needs = (
                f"--{next(iter(of_http)).replace('_', '-')} needs" if of_http else "Give it --socket PATH, or"
            )
            raise ValueError(f"{needs} --http PORT.")
        path, options = None if socket is None else read_path(socket), _options(flags)
        loader = _with_arguments(load, arg)
        if "cpu_load" in options:
            options["cpu_load"] = _with_arguments(options["cpu_load"], arg)
        serving.run(
            loader, options, path, None if http is None else _fronts(http, of_http), patience, metrics, record
        )
    except (ValueError, OakumError, OSError) as error:
        typer.echo(f"oakum serve: {error}", err=True)
        raise typer.Exit(2 if isinstance(error, ValueError) else 1) from None


def _options(flags: dict[str, Any]) -> dict[str, Any]:
    """The keywords of ``Service``, which checks them."""
    options = {name: read_seconds(name, text) if name in _TIMES else text for name, text in flags.items()}
    if "idle" in options:
        options["idle"] = demands.read_idle(options["idle"])
    if "wait" in options and options["wait"] is None:
        options["wait"] = float("inf")  # For Service, None would be the default, which may be 0.
    if (word := flags.get("fallback", "").strip().lower()) in ("all", "true", "none", "false"):
        options["fallback"] = word in ("all", "true")
    if flags.get("preload", "-").strip().lower() in ("", "none"):
        options["preload"] = ()
    if "warmup" in flags:
        options["warmup"] = _arguments(flags["warmup"])
    return options


def _fronts(address: str, options: dict[str, Any]) -> Callable[[], Any]:
    from oakum.cli.fronts import Fronts

    if "body_timeout" in options:
        options["body_timeout"] = read_seconds("body_timeout", options["body_timeout"])
    count, no_auth = options.pop("http_workers", 1), options.pop("no_auth", False)
    return lambda: Fronts(address, count, options, no_auth=no_auth)


def _with_arguments(load: str, pairs: list[str] | None) -> Any:
    from oakum.service.arguments import LoaderWithArguments
    from oakum.service.settings import read_loader

    values: dict[str, str] = {}
    for pair in pairs or ():
        name, equals, value = pair.partition("=")
        if not (equals and (name := name.strip().replace("-", "_")).isidentifier()):
            raise ValueError(f"--arg must be NAME=VALUE, not {pair!r:.80}.")
        if values.setdefault(name, value) != value:
            raise ValueError(f"--arg gives {name} twice. For a list, write it in JSON.")
    return LoaderWithArguments(str(read_loader("load", load)), values) if values else load


def _arguments(text: str) -> tuple[object, ...] | str:
    if re.fullmatch(r"\s*[\w.]+\s*:\s*[\w.]+\s*", text):
        return text
    try:
        arguments = json.loads(text)
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, list):
        raise ValueError(
            f"""warmup must be a JSON list of arguments, such as '["hi"]', """
            f"or MODULE:FUNCTION, not {text!r:.80}."
        )
    return tuple(arguments)
