"""``Service``: a model in worker processes, so that a dead context, a crash or a hang costs one request.

::

    caller ────────── supervisor ────────── template      imports frameworks, never starts the driver
      │      status    │  starts, times and     │ fork
      │                │  replaces workers;     ▼
      │                │  keeps the weights   worker, standby
      │                └────── board ──────────┤          what is running, in shared memory
      └────────────────────── link ────────────┘          requests and replies, one for each pair

Requests never pass through the supervisor. The caller owns the queue, and keeps each request until it is
answered. When a worker goes, the supervisor reads from its board which request had started: the caller fails
that one and sends the others elsewhere. A supervisor serves any number of callers.
"""
