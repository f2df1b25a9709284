"""``inline``."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def inline() -> Iterator[None]:
    """Services that are made inside the block run ``load`` and their requests on threads of this process::

        with oakum.testing.inline(), mock.patch("model.build"), oakum.Service(model.load) as service:
            assert service("text") == ...

    So mocks, ``caplog`` and ``breakpoint()`` work. Queues, batches and streams are the real ones, and
    arguments, results and errors are still pickled. No ``timeout`` or memory setting applies, there are no
    standbys, and a crash is this process's own.
    """
    from oakum.service.client.service import substitutes
    from oakum.testing.threads import InlineOwner

    substitutes.append(InlineOwner)
    try:
        yield
    finally:
        substitutes.remove(InlineOwner)
