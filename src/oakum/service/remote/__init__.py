"""One service for several programs: ``oakum serve`` and ``connect``.

::

    client ── socket ── gateway, in `oakum serve`     the greeting, counts, status, and the order to drain
      │                    │ owns
      ├────── wire ─── supervisor                     handed over in the greeting
      └────── link ─── worker                         requests and replies

After its greeting a client is a caller like any other, with a queue of its own. No request passes through the
gateway, so a call costs what it costs in the process that made the service.
"""
