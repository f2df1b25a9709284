"""The global random generators of NumPy and PyTorch, in a service's workers.

If the program has seeded one, every worker's ``load`` draws what a direct call would, so random weights are
the same in all. Requests then draw afresh in each worker, unless ``load`` has chosen a seed of its own.
"""

import pickle
import sys
from functools import partial
from typing import Any

from oakum.frameworks.imports import imported, when_imported

#: By module, for those that have been seeded.
States = dict[str, bytes]

# PyTorch's own seeds take 64 bits and its generator uses only the low 32. So a higher bit shows, and changes
# nothing, that a seed was carried here rather than chosen by load.
_SEED_BITS = 32
_CARRIED = 1 << 62

_numpy_carried: Any = None
_is_loading = True


def read() -> States:
    states: States = {}
    if random := imported("numpy.random"):
        bits = random.get_bit_generator()
        if bits.seed_seq is None or bits is _numpy_carried:
            states["numpy.random"] = pickle.dumps(
                (bits is _numpy_carried and bits.seed_seq is not None, bits.state)
            )
    generator = getattr(imported("torch"), "default_generator", None)
    seed = generator and generator.initial_seed()
    if generator and isinstance(seed, int) and not (seed & ~_CARRIED) >> _SEED_BITS:
        states["torch"] = pickle.dumps((seed, bytes(generator.get_state().tolist())))
    return states


def begin_loading(states: States) -> None:
    """In a new worker, which would otherwise draw the same numbers as every other fork of its template."""
    if random := imported("numpy.random"):
        random.set_bit_generator(random.MT19937())
    if torch := imported("torch"):
        torch.default_generator.seed()
    for name, state in states.items():
        when_imported(name, partial(_RESTORERS[name], state, is_carried=True))


def restore(states: States) -> None:
    """As another worker had them at this point of ``load``."""
    for name, state in states.items():
        when_imported(name, partial(_RESTORERS[name], state, is_carried=False))


def end_loading() -> None:
    global _is_loading
    _is_loading = False
    random = imported("numpy.random")
    if random and random.get_bit_generator() is _numpy_carried and _numpy_carried.seed_seq is not None:
        random.set_bit_generator(random.MT19937())
    torch = imported("torch")
    if (
        torch
        and isinstance(seed := torch.default_generator.initial_seed(), int)
        and seed >> _SEED_BITS == _CARRIED >> _SEED_BITS
    ):
        torch.seed()


def _restore_numpy(pickled: bytes, random: Any, *, is_carried: bool) -> None:
    global _numpy_carried
    was_carried, state = pickle.loads(pickled)
    if _is_loading:
        bits = getattr(random, state["bit_generator"])()
        random.set_bit_generator(bits)
        if is_carried or was_carried:
            _numpy_carried = bits
        else:
            random.seed(0)  # It then counts as seeded by load.
        random.get_bit_generator().state = state


def _restore_torch(pickled: bytes, torch: Any, *, is_carried: bool) -> None:
    seed, state = pickle.loads(pickled)
    if _is_loading:
        torch.cuda.manual_seed_all(seed & ~_CARRIED)
        marked = (seed | _CARRIED * is_carried).to_bytes(8, sys.byteorder) + state[8:]
        torch.default_generator.set_state(torch.frombuffer(bytearray(marked), dtype=torch.uint8))


_RESTORERS = {"numpy.random": _restore_numpy, "torch": _restore_torch}
