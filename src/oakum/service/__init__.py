"""``Service``: a model in worker processes, so that a dead context, a crash or a hang costs one request.

::

    client ──┐                          ┌── template     imports frameworks, never starts the driver
    client ──┼── supervisor ────────────┤      │ fork
    client ──┘    the queue, the clock, │      ▼
      ▲           the shared weights    └── worker, standby
      └── status page ──┘  └───── board ───────┘        both in shared memory

A request goes from its client to the supervisor to a worker, and its answer comes back the same way. Large
arrays lie in shared memory, and the supervisor never opens them. When a worker goes, its board says which
requests it had started. If there was one it fails, and if there were several each runs again alone.
"""
