"""``ProcessLock``."""

import os
import threading

from oakum.core.locks import ProcessLock
from support import isolated


@isolated(on="none")
def test_a_forked_child_finds_free_a_lock_that_another_thread_held():
    lock = ProcessLock()
    (holder := threading.Thread(target=lock.here.acquire)).start()
    holder.join()
    assert not lock.here.acquire(blocking=False)
    if not (pid := os.fork()):
        os._exit(0 if lock.here.acquire(blocking=False) else 1)
    assert os.waitpid(pid, 0)[1] == 0
