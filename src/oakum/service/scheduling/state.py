"""Requests and workers, as the scheduler knows them. Times are in seconds."""

import enum
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from oakum.service.protocol import Extras, Problem, Rules, request_id


@dataclass(eq=False, slots=True)
class Client:
    requests: dict[int, "Request"] = field(default_factory=dict)
    """Those that have not ended, by the client's own id."""
    waiting: dict["Request", None] = field(default_factory=dict)
    """Those in the queue. The newest is last."""
    waiting_bytes: int = 0
    turn: int = 0
    """When it was last served, by the queue's count."""
    peer: Any = None
    """The supervisor's."""


@dataclass(eq=False, slots=True)
class Request:
    """It is in the queue, or with ``worker``, or has ended. ``timeout`` and ``wait`` are as in ``Submit``."""

    client: Client
    id: int
    method: str
    size: int
    timeout: float | None
    wait: float | None
    device: str | None
    """That of the caller's ``with`` block, or the CPU once a GPU has run out of memory."""
    is_stream: bool
    arrived: float
    payload: Any = None
    """The supervisor's."""
    extras: Extras | None = None
    priority: int = 0

    serial: int = 0
    route: Any = None
    """Set while it is in the queue."""
    worker: "Worker | None" = None
    lane: "Lane | None" = None
    rules: Rules | None = None
    """Those under which it was last sent."""
    sent_at: float = 0.0
    expires: float = math.inf
    has_started: bool = False
    """It could not be recalled from its worker. If this is False it may have started all the same."""
    has_yielded: bool = False
    had_company: bool = False
    """Its worker was lost while others were running too."""
    is_suspect: bool = False
    """It had company, and is to run again alone."""
    has_run_before: bool = False
    """So it is never refused as one that has not run."""
    lost_with: "Worker | None" = None
    """The worker whose loss has made it a suspect, until another request has been found guilty of that."""
    kills: bool = False
    """Ctrl-C has cancelled it."""
    has_overflowed: bool = False
    """Its ``wait`` is over, and the CPU may take it too."""
    diversion: tuple[str, str] | None = None
    """Which GPU it has left and why, if it runs on the CPU."""
    turns_lost: int = 0
    """How often it has given way to a neighbour, and gone back to the queue."""
    is_heard: bool = True
    """False once its outcome no longer matters: it has been cancelled or cut off, or its client has gone."""
    last_word: Problem | None = None
    """Why it was cut off. Its client hears that once the worker has let go of its arguments."""


def id_of(request: Request) -> str:
    """The id that users see."""
    return request_id(request.serial, request.extras)


@dataclass(eq=False, slots=True)
class Lane:
    """One of a worker's ``concurrency`` places. It holds a request, or all those for one batched method."""

    key: "str | Request"
    slot: tuple[str, str] | None
    """The device and group whose cap it counts towards."""
    count: int = 0
    bytes: int = 0
    lowest: float = math.inf
    """No request that it has held had a lower priority."""


class State(enum.Enum):
    """A worker only ever moves down this list, except that one which is parked or away may load again."""

    loading = "loading"
    standby = "standby"
    active = "active"
    draining = "draining"
    """It finishes its requests, and takes no more."""
    parking = "parking"
    parked = "parked"
    """It has let go of the shared weights, and its context is still on the GPU."""
    leaving = "leaving"
    away = "away"
    """Its process lives, and holds nothing on the GPU."""
    exiting = "exiting"
    """It has been told to exit, has been killed, or is dying. It may still hold memory."""


class Notice(NamedTuple):
    """What a worker needs to know of the others on its device."""

    allowance: int
    """Its part of the limit in bytes, or 0 for all that the shared weights leave."""
    must_wait: bool
    """One that is exiting may still hold memory."""
    is_unsettled: bool
    """That, or one is loading, so the device's free memory says nothing about this worker."""
    has_standby: bool


@dataclass(eq=False, slots=True)
class Worker:
    device: str
    pool: Any
    since: float
    """When it came into its state."""
    attempt: int
    """How many rounds of loading had failed when it was started."""
    state: State = State.loading
    requests: dict[Request, None] = field(default_factory=dict)
    """Those that it has been sent, oldest first."""
    lanes: dict[str | Request, Lane] = field(default_factory=dict)
    recalled: int = 0
    """How many have been recalled since it last replied. Their messages are still in its channel."""
    verdict: Problem | None = None
    """Why it has been killed, for the requests that cannot be recalled from it."""
    used_at: float = 0.0
    """When its last request ended."""
    is_stale: bool = False
    """A restart is to replace it."""
    is_kept: bool = False
    """Its pool is going to sleep, and it is to leave the GPU without exiting."""
    size_away: int = 0
    answered: int = 0
    limit_passed: str | None = None
    """``max_requests`` or ``max_host_memory``, once it is due to be recycled."""
    has_loaded: bool = False
    is_accounted_for: bool = False
    """Its end is no news: it was asked for, or has been reported."""
    kill_at: float = math.inf
    killed_at: float = math.inf
    notice: Notice | None = None
    process: Any = None
    """The supervisor's."""


class Standing(NamedTuple):
    """How a service stands on one GPU, for its neighbours."""

    state: str
    since: float
    quiet_since: float
    obstacle: str


class Progress(NamedTuple):
    """What a worker's board and stderr show at one moment."""

    started: dict[Request, tuple[float, float]]
    """The deadline of each request that it has begun, and since when that has been waiting for its reader."""
    stderr: str = ""
    """Lines to end a message with. Past a deadline they begin with the stack."""
