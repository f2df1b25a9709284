"""What the figures should be. A name ends with its unit, and a list of samples counts as its median."""

import operator
import statistics

PEERS = ("process_pool", "loky", "ray_actor")
_COMPARE = {"under": operator.lt, "at most": operator.le, "at least": operator.ge}


def _speed_up(name):
    return lambda f: f["new_process.best_ms"] / f[name]


def _ratio(name, other):
    return lambda f: f[name] / f[other]


def _best_peer(f):
    return min(f[f"{peer}.frame_ms"] for peer in PEERS)


def _batching(row, texts, photos):
    def share(name, baseline):
        return lambda f: f[f"{name}_per_s"] / f[f"{baseline}_per_s"]

    def failures(f):
        return f[f"{texts}.faulting_innocent_failures"] + f[f"{texts}.raising_innocent_failures"]

    def added(f):
        return f[f"{texts}.lone_ms"] - f[f"{texts}.direct_lone_ms"]

    rows = [
        ("acall, as a share of batches of 64", share(f"{texts}.acall", f"{texts}.direct"), "at least", 0.7),
        ("Four connect processes, the same", share(f"{texts}.connect", f"{texts}.direct"), "at least", 0.7),
        ("Added to a lone request, ms", added, "at most", 0.5),
        (
            "Images, as a share of batches of 32",
            share(f"{photos}.acall", f"{photos}.direct"),
            "at least",
            0.8,
        ),
        (
            "A fault a second, as a share of calm",
            share(f"{texts}.faulting", f"{texts}.acall"),
            "at least",
            0.7,
        ),
        ("The slowest innocent request then, ms", lambda f: f[f"{texts}.slowest_innocent_ms"], "under", 500),
        ("Innocent requests that failed", failures, "at most", 0),
    ]
    return [(row, f"{row.capitalize()}: {title}", *rest) for title, *rest in rows]


def _urgency(row):
    def share(name):
        return lambda f: f[f"{row}.{name}_per_s"] / f[f"{row}.alone_per_s"]

    def delay(f):
        return (f[f"{row}.urgent_p99_ms"] - f[f"{row}.lone_ms"]) / f[f"{row}.batch_ms"]

    return [
        (row, "Added to an urgent request at p99, in batches", delay, "at most", 2),
        (row, "A bulk job beside them, as a share of it alone", share("beside_urgent"), "at least", 0.85),
        (row, "With max_requests=1000, the same", share("recycled"), "at least", 0.9),
    ]


def _http(row):
    def ratio(figure, best):
        return lambda f: (
            f[f"{row}.oakum.{figure}"] / best(f[f"{row}.{peer}.{figure}"] for peer in ("mosec", "litserve"))
        )

    return [
        (row, "HTTP requests a second, over the better peer's", ratio("per_s", max), "at least", 2),
        (row, "A lone one's time, over the better peer's", ratio("lone_ms", min), "at most", 1),
        (row, "Requests that one fault fails", lambda f: f[f"{row}.oakum.failures"], "at most", 1),
    ]


# Row, what is measured, how, and the bound.
TARGETS = [
    (
        "calls",
        "No-op, as a share of ProcessPoolExecutor's",
        lambda f: f["service.noop_us"] / f["process_pool.noop_us"],
        "at most",
        0.5,
    ),
    (
        "calls",
        "25 MB frame, times faster than the best peer",
        lambda f: _best_peer(f) / f["service.frame_ms"],
        "at least",
        10,
    ),
    ("growth", "Caller's growth over 1,000,000 items, MiB", lambda f: f["service.growth_mib"], "under", 2),
    (
        "scaling",
        "Supervisor's cost with 256 clients, over that with 1",
        lambda f: f["clients_256.supervisor_us"] / f["clients_1.supervisor_us"],
        "at most",
        1.25,
    ),
    (
        "scaling",
        "Supervisor's cost with 10,000 queued, over that with 10",
        lambda f: f["queued_10000.supervisor_us"] / f["queued_10.supervisor_us"],
        "at most",
        1.25,
    ),
    (
        "standby",
        "Failover less one request, ms",
        lambda f: f["standby.recovery_ms"] - f["standby.request_ms"],
        "at most",
        3,
    ),
    ("standby", "Error to next answer with a standby, ms", lambda f: f["standby.recovery_ms"], "under", 10),
    ("standby", "That, times faster than a new process", _speed_up("standby.recovery_ms"), "at least", 500),
    (
        "restart",
        "Error to next answer with no standby, ms",
        lambda f: f["restart.recovery_ms"],
        "under",
        1000,
    ),
    ("restart", "That, times faster than a new process", _speed_up("restart.recovery_ms"), "at least", 10),
    ("idle", "First answer after sleep, ms", lambda f: f["idle.wake_ms"], "under", 1000),
    ("idle", "That, times faster than a new process", _speed_up("idle.wake_ms"), "at least", 7),
    (
        "idle",
        "On the card when asleep or closed, MiB",
        lambda f: max(f["asleep.most_mib"], f["closed.mib"]),
        "at most",
        0,
    ),
    (
        "idle",
        "Processes on the card then",
        lambda f: max(f["asleep.most_processes"], f["closed.processes"]),
        "at most",
        0,
    ),
    (
        "throughput",
        "Batch 32, as a share of calling it in the process",
        lambda f: f["served.images_per_s"] / f["direct.images_per_s"],
        "at least",
        0.95,
    ),
    ("leaving", "An idle program on the card, MiB", lambda f: f["leaving.first_idle_mib"], "under", 8),
    (
        "leaving",
        "ResNet-50 under --idle, over the plain time",
        lambda f: f["leaving.slowdown"],
        "at most",
        1.02,
    ),
    ("leaving", "Its first request after idle, ms", lambda f: f["leaving.first_ms"], "at most", 500),
    ("leaving", "A return with 8 GiB, ms", lambda f: f["leaving.large_ms"], "at most", 2000),
    ("leaving", "The same with --adopt", lambda f: f["leaving.adopted_ms"], "at most", 700),
    ("leaving", "A compiled service's wake, ms", lambda f: f["compiled.wake_ms"], "at most", 600),
    ("neighbours", "Failures among ten services", lambda f: f["neighbours.failures"], "at most", 0),
    (
        "neighbours",
        "A 2 GiB model for which another leaves, ms",
        lambda f: f["neighbours.swap_ms"],
        "at most",
        1000,
    ),
    (
        "neighbours",
        "Times faster than swapping processes",
        _ratio("neighbours.process_swap_ms", "neighbours.swap_ms"),
        "at least",
        8,
    ),
    (
        "neighbours",
        "The same if its context has left too, ms",
        lambda f: f["neighbours.far_swap_ms"],
        "at most",
        1000,
    ),
    (
        "neighbours",
        "Times faster than swapping processes, then",
        _ratio("neighbours.process_swap_ms", "neighbours.far_swap_ms"),
        "at least",
        8,
    ),
    (
        "neighbours",
        "Two busy services, as a share of one alone",
        _ratio("turns.together_per_s", "turns.alone_per_s"),
        "at least",
        0.8,
    ),
    (
        "neighbours",
        "A request among neighbours, over one alone",
        _ratio("neighbours.among_ms", "neighbours.alone_ms"),
        "at most",
        1,
    ),
    *_batching("batching", "encoder", "photos"),
    *_batching("overhead", "stand_in", "photos_stand_in"),
    *_urgency("urgency"),
    *_urgency("urgency_overhead"),
    *_http("http"),
    *_http("http_overhead"),
    (
        "large",
        "16 GB model: failover less one request, ms",
        lambda f: f["large.recovery_ms"] - f["large.request_ms"],
        "at most",
        10,
    ),
    (
        "large",
        "Its worker and standby together, in models",
        lambda f: f["large.with_standby_mib"] / f["large.model_mib"],
        "under",
        1.5,
    ),
    (
        "large",
        "What the standby adds, MiB",
        lambda f: f["large.with_standby_mib"] - f["large.alone_mib"],
        "under",
        1024,
    ),
    (
        "large",
        "Peak above the model while sharing, MiB",
        lambda f: f["large.peak_above_model_mib"],
        "at most",
        512,
    ),
]


def _number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def list_figures(figures):
    for name, value in figures.items():
        if isinstance(value, list):
            spread = f"{len(value)} from {_number(min(value))} to {_number(max(value))}"
            yield f"{name}: {_number(statistics.median(value))} (median of {spread})"
        else:
            yield f"{name}: {value if isinstance(value, str) else _number(value)}"


def table(rows, figures):
    """Markdown. A target is open when a figure that it needs was not measured."""
    medians = {name: statistics.median(v) if isinstance(v, list) else v for name, v in figures.items()}
    lines = ["| Benchmark | Measured | Target | Verdict |", "|---|---|---|---|"]
    for row, title, measure, relation, bound in TARGETS:
        if row not in rows:
            continue
        try:
            value = measure(medians)
        except KeyError as missing:
            shown, verdict = "", f"open: no {missing.args[0]}"
        else:
            shown, verdict = _number(value), "holds" if _COMPARE[relation](value, bound) else "MISSED"
        lines.append(f"| {title} | {shown} | {relation} {bound:,} | {verdict} |")
    return "\n".join(lines)
