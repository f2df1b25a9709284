"""Draws a timeline with matplotlib: memory on each GPU, and the calls beneath."""

import itertools
import math
from collections import Counter
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from oakum.core.sizes import format_size
from oakum.core.text import printable
from oakum.timeline.parsing import Sample, Timeline
from oakum.timeline.readings import CARD_TOTAL, CARD_USED, LIMIT

# No red among them, which is for faults.
_COLOURS = ("#4477aa", "#66ccee", "#228833", "#ccbb44", "#aa3377", "#997700", "#44aa99", "#bbbbbb")
_RED, _INK, _GREY = "#cc3311", "#222222", "#777777"
_MARKERS = {
    "out of memory": "v",
    "context lost": "X",
    "worker died": "s",
    "deadline exceeded": "o",
    "load failed": "D",
}
_MOST_LANES = 8
_MOST_FAULT_LINES = 60
_UNITS = (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10))
_LEGEND = {"loc": "upper left", "bbox_to_anchor": (1.01, 1), "frameon": False, "borderaxespad": 0}


def draw(timeline: Timeline) -> Figure:
    devices = sorted({*timeline.memory, *timeline.bounds}, key=lambda name: (len(name), name)) or [""]
    lanes = _lanes(timeline)
    heights = [3.4] * len(devices) + ([0.35 + 0.22 * len(lanes)] if lanes else [])
    figure = Figure(figsize=(10, sum(heights) + 0.7), dpi=120, layout="constrained")
    panels = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    colours = _colours(timeline)
    for device, panel in zip(devices, panels, strict=False):
        _draw_memory(panel, timeline, device, colours)
    if lanes:
        _draw_calls(panels[-1], lanes, timeline.seconds)
    for panel in panels:
        panel.spines[["top", "right"]].set_visible(False)
    panels[-1].set_xlim(0, timeline.seconds)
    panels[-1].set_xlabel("Seconds" if timeline.is_whole else "Seconds (the recording was cut short)")
    return figure


def _colours(timeline: Timeline) -> dict[str, str]:
    """For the largest holders, in the order in which they first appear. The last colour is for the rest."""
    peaks = Counter[str]()
    for _, held in itertools.chain(*timeline.memory.values()):
        peaks |= Counter(held)
    largest = dict(peaks.most_common(len(_COLOURS) - 1))
    return dict(zip((name for name in peaks if name in largest), _COLOURS, strict=False))


def _draw_memory(panel: Any, timeline: Timeline, device: str, colours: dict[str, str]) -> None:
    memory, bounds = (
        _to_the_end(each.get(device, []), timeline.seconds) for each in (timeline.memory, timeline.bounds)
    )
    peak = max((sum(held.values()) for _, held in memory), default=0)
    limit, used, total = (
        max((values.get(name, 0) for _, values in bounds), default=0)
        for name in (LIMIT, CARD_USED, CARD_TOTAL)
    )
    # A line far above the data would flatten it, so that one is given in the title instead.
    reach = 4 * max(peak, min(limit, 4 * peak)) if peak else math.inf
    top = max([peak, 1 << 10, *(size for size in (limit, used, total) if size <= reach)])
    unit, scale = next((name, size) for name, size in _UNITS if top >= 2 * size or name == "KiB")

    legend = _draw_holders(panel, memory, colours, scale)
    for name, highest, label, style in (
        (CARD_USED, used, "All that the card holds", {"color": _GREY, "linewidth": 0.8}),
        (LIMIT, limit, "Limit", {"color": _INK, "linewidth": 1.3, "linestyle": "--"}),
        (CARD_TOTAL, total, "The card's total", {"color": _GREY, "linewidth": 1.3, "linestyle": ":"}),
    ):
        if 0 < highest <= top:
            absent = 0 if name == CARD_USED else math.nan
            sizes = [(values.get(name) or absent) / scale for _, values in bounds]
            legend += panel.step([when for when, _ in bounds], sizes, where="post", label=label, **style)
    legend += _draw_faults(panel, timeline, device)

    figures = [("peak", peak), ("limit", limit), ("card", total)]
    title = ", ".join(f"{name} {format_size(size)}" for name, size in figures if size)
    panel.set_title(
        _text(f"{device}: {title}" if device else "No GPU memory was used"), loc="left", fontsize=11
    )
    panel.set_ylim(0, 1.14 * top / scale)
    panel.set_ylabel(unit if device else "")
    if not device:
        panel.set_yticks([])
    if legend:
        panel.legend(legend, [_text(entry.get_label()) for entry in legend], **_LEGEND)


def _draw_holders(panel: Any, memory: list[Sample], colours: dict[str, str], scale: int) -> list[Any]:
    layers = [(name, colour, [held.get(name, 0) for _, held in memory]) for name, colour in colours.items()]
    rest = [sum(size for name, size in held.items() if name not in colours) for _, held in memory]
    layers = [layer for layer in (*layers, ("Other libraries", _COLOURS[-1], rest)) if any(layer[2])]
    times, floor = [when for when, _ in memory], [0.0] * len(memory)
    for _, colour, sizes in layers:
        ceiling = [below + size / scale for below, size in zip(floor, sizes, strict=True)]
        # The edge keeps a spike that is narrower than a pixel in sight.
        rises = [top if size else math.nan for top, size in zip(ceiling, sizes, strict=True)]
        panel.fill_between(times, floor, ceiling, step="post", facecolor=colour, linewidth=0)
        panel.vlines(times, floor, rises, color=colour, linewidth=0.8)
        floor = ceiling
    return [Patch(color=colour, label=name) for name, colour, _ in reversed(layers)]


def _draw_faults(panel: Any, timeline: Timeline, device: str) -> list[Any]:
    """One that has no panel of its own, as on the CPU, shows in all."""
    drawn = {*timeline.memory, *timeline.bounds}
    faults = [(when, kind) for when, kind, place in timeline.faults if place == device or place not in drawn]
    across, legend = panel.get_xaxis_transform(), []
    for kind, marker in _MARKERS.items():
        if times := sorted(when for when, found in faults if found == kind):
            style = {"marker": marker, "color": _RED, "linestyle": "none", "markersize": 7}
            panel.plot(times, [0.96] * len(times), transform=across, clip_on=False, label=kind, **style)
            if len(faults) <= _MOST_FAULT_LINES:
                panel.vlines(times, 0, 0.96, transform=across, color=_RED, linewidth=0.6, alpha=0.6)
            legend.append(Line2D([], [], label=kind.capitalize(), **style))  # type: ignore[arg-type]
    return legend


def _lanes(timeline: Timeline) -> list[tuple[str, set[tuple[float, float, bool]]]]:
    lanes = sorted(timeline.calls.items(), key=lambda lane: (-len(lane[1]), lane[0]))
    if len(lanes) > _MOST_LANES:
        rest = lanes[_MOST_LANES - 1 :]
        lanes[_MOST_LANES - 1 :] = [(f"{len(rest)} others", set().union(*(calls for _, calls in rest)))]
    return lanes


def _draw_calls(panel: Any, lanes: list[tuple[str, set[tuple[float, float, bool]]]], seconds: float) -> None:
    legend = {}
    for row, (_, calls) in enumerate(lanes):
        for failed, label, colour in ((False, "Calls", _GREY), (True, "Failed or unfinished", _RED)):
            # Each is a little short, so that calls in a row can be told apart, and none is too thin to see.
            spans = [
                (start, max(end - start - seconds / 500, seconds / 400))
                for start, end, outcome in calls
                if outcome == failed
            ]
            if spans:
                panel.broken_barh(spans, (row - 0.3, 0.6), facecolor=colour, linewidth=0)
                legend[label] = Patch(color=colour, label=label)
    panel.set_yticks(range(len(lanes)), [_text(name, 24) for name, _ in lanes])
    panel.set_ylim(len(lanes) - 0.4, -0.6)
    panel.tick_params(axis="y", length=0)
    panel.legend(handles=[legend[label] for label in sorted(legend)], **_LEGEND)


def _to_the_end(samples: list[Sample], seconds: float) -> list[Sample]:
    return [*samples, (seconds, samples[-1][1])] if samples else []


def _text(text: str, longest: int = 80) -> str:
    """Matplotlib would read dollar signs as mathematics."""
    text = printable(text)
    return (text if len(text) <= longest else f"{text[: longest - 1]}…").replace("$", r"\$")
