"""The table that ``oakum run --report`` prints."""

from collections import Counter, defaultdict

from oakum.core.sizes import format_size
from oakum.memory.counted import TOTAL, holder_name


def describe_peaks(rows: list[tuple[str, str, bool, int, int]]) -> str:
    """Each library's peak is its own, so together they can exceed the GPU's."""
    totals: dict[str, int] = {}
    libraries = defaultdict[str, Counter[str]](Counter)
    for gpu, holder, pooled, _, peak in rows:
        if holder == TOTAL:
            totals[gpu] = peak
        elif peak:
            name = holder_name(holder)
            libraries[gpu][f"{name} (in the pool)" if pooled else name] += peak
    lines = []
    for gpu, peaks in libraries.items():
        lines.append(f"oakum run: peak of {format_size(totals.get(gpu, 0))} on {gpu}")
        width = max(map(len, peaks))
        lines += [f"  {name:<{width}}  {format_size(peak):>10}" for name, peak in peaks.most_common()]
    return "\n".join(lines or ["oakum run: no GPU memory was allocated."]) + "\n"
