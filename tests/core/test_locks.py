import os
import random
import signal
import threading

from oakum.core.locks import ProcessLock, new_lock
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


@isolated(on="none")
def test_a_signal_that_raises_never_leaves_a_lock_held():
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    chance, locks, free = random.Random(0), [new_lock() for _ in range(500)], []
    for lock in locks:
        try:
            signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-5, 1e-4))
            while True:
                with lock:
                    pass
        except KeyboardInterrupt:
            pass
    other = threading.Thread(target=lambda: free.extend(lock.acquire(blocking=False) for lock in locks))
    other.start()
    other.join()
    assert free == [True] * len(locks)
