"""``batched``: which requests merge, how results are cut, and mistakes."""

import asyncio
import json
import logging
import os
import pickle
import random
import signal
import threading
import time
from unittest import mock

import pytest

import oakum
from recovery.common import raises, start
from service.common import LONG, MIB, quietly, tidy
from service.models import Gate, Held, each, lines, outcomes, tally, together
from serving.common import command, in_fork, serving
from support import isolated, run_python
from support.driver import wait_until

on_the_cpu = isolated(on="none")


def keep_logs():
    class Keep(logging.Handler):
        def emit(self, record):
            heard.append(record.getMessage())

    heard = []
    logging.getLogger().addHandler(Keep())
    return heard


def company(items):
    return [tuple(items)] * len(items)


@oakum.batched(max_size=8)
def doubled(numbers):
    """Twice each."""
    return [2 * number for number in numbers]


def load_doubled(device):
    return doubled


def load_sizes(device):
    return oakum.batched(lambda items: time.sleep(0.005) or [(item, tuple(items)) for item in items])


def test_outside_a_service_a_call_is_a_batch_of_one():
    import numpy as np

    class Model:
        @oakum.batched
        def scale(self, numbers, by=None):
            return {"scaled": np.array(numbers) * (by or 1), "model": [self]}

        @oakum.batched(size=len)
        @classmethod
        def own(cls, texts):
            return [cls]

        @oakum.batched
        async def later(self, items):
            return [ValueError(item) if item else items for item in items]

    model = Model()
    assert (doubled(4), doubled(numbers=5), doubled.__name__, doubled.__doc__) == (
        8,
        10,
        "doubled",
        "Twice each.",
    )
    assert pickle.loads(pickle.dumps(doubled)) is doubled
    assert (model.scale(3, by=2), model.scale(3)["scaled"]) == ({"scaled": 6, "model": model}, 3)
    assert (model.own(texts="a"), Model.own("a"), asyncio.run(model.later(0))) == (Model, Model, [0])
    with pytest.raises(ValueError, match="bad"):
        asyncio.run(model.later("bad"))


@pytest.mark.parametrize("is_guard_outside", [True, False])
def test_a_guard_runs_the_whole_batch_in_either_order(is_guard_outside):
    seen = []
    decorators = [oakum.batched, oakum.guard(slots=1, cost=lambda self, items: seen.append(items) or 0)]
    inner, outer = decorators if is_guard_outside else reversed(decorators)

    class Model:
        @outer
        @inner
        def run(self, items):
            return [(item, oakum.current()) for item in items]

    assert Model().run(1) == (1, oakum.cpu())
    assert asyncio.run(Model().run.acall(2)) == (2, oakum.cpu())
    assert (Model.run.stats().cpu_calls, Model.run.policy.slots.count) == (2, 1)


@pytest.mark.parametrize(
    ("mistake", "kind", "words"),
    [
        (lambda: oakum.batched(max_size=0), ValueError, "max_size must be a whole number, 1 or more, not 0"),
        (lambda: oakum.batched(64), TypeError, r"batched\(max_size=64\)"),
        (lambda: oakum.batched(maxsize=4), ValueError, "max_size"),
        (lambda: oakum.batched(retry=False), ValueError, "option of guard"),
        (lambda: oakum.batched(max_wait=float("inf")), ValueError, "for ever"),
        (lambda: oakum.batched(max_wait=-1), ValueError, "max_wait must be"),
        (lambda: oakum.batched(key="shape"), ValueError, "key must be a function"),
        (lambda: oakum.batched(lambda items: (yield)), TypeError, "is a generator"),
        (lambda: oakum.batched(doubled), TypeError, "batched already"),
        (lambda: doubled(), TypeError, "needs an argument"),
        (lambda: oakum.batched(lambda items: iter(items))(1), TypeError, "one list_iterator"),
        (lambda: oakum.batched(list, size=str)(1), ValueError, "must be a number"),
        (lambda: oakum.Service(load_doubled, concurrency=0), ValueError, "concurrency must be"),
        (lambda: oakum.Service(load_doubled, concurrency=1025), ValueError, "at most 1024"),
    ],
)
def test_a_mistake_is_named(mistake, kind, words):
    with pytest.raises(kind, match=words):
        mistake()


@on_the_cpu
@tidy
def test_requests_merge_if_they_fill_the_same_parameters_and_have_equal_keys(tmp_path):
    import numpy as np

    @oakum.batched(
        max_size=3, key=lambda text, heat=0, **others: {"a": [1], "b": [2], "!": np.ones(2)}[text[0]]
    )
    def run(texts, heat=None, **others):
        return [(texts, heat, others)] * len(texts)

    calls = [(("a1",), {}), (("b1",), {}), ((), {"texts": "a2"}), (("a3", 1), {}), (("?",), {}), (("!",), {})]
    calls += [(("a4",), {"heat": 2}), (("a5",), {"x": 1, "y": 2}), (("a6",), {"y": 4, "x": 3})]
    with oakum.Service(lambda device: Held(run)) as service:
        found = [outcomes(together(service, tmp_path, part)) for part in (calls[:3], calls[3:6], calls[6:9])]
        assert found[0] == [(["a1", "a2"], None, {}), (["b1"], None, {}), (["a1", "a2"], None, {})]
        assert found[1][0] == (["a3"], [1], {})
        assert [(type(error), "The key of" in error.__notes__[0]) for error in found[1][1:]] == [
            (KeyError, True),
            (ValueError, True),
        ]
        assert found[2] == [(["a4"], [2], {}), *[(["a5", "a6"], None, {"x": [1, 3], "y": [2, 4]})] * 2]
        by_both = outcomes(together(service, tmp_path, [calls[3], calls[6], (("a", 1, 2), {})]))
        assert by_both[:2] == [(["a3", "a4"], [1, 2], {})] * 2
        assert "cannot take these arguments" in str(by_both[2])
        sizes = [len(texts) for texts, _, _ in outcomes(together(service, tmp_path, each(*"aaaaaaa")))]
        assert sizes == [3, 3, 3, 3, 3, 3, 1]


@on_the_cpu
@tidy
def test_a_long_text_does_not_pad_the_short_ones(tmp_path):
    texts = ["long" * 100, *map(str, range(10, 41)), "longer" * 100, "middle" * 5]
    with oakum.Service(lambda device: Held(oakum.batched(company, max_size=512, size=len))) as service:
        batches = outcomes(together(service, tmp_path, each(*texts)))
    assert batches == [(texts[0],), *[tuple(texts[1:32])] * 31, (texts[32],), (texts[33],)]


@on_the_cpu
@tidy
def test_results_are_cut_into_what_each_request_would_have_got(tmp_path):
    import numpy as np
    import torch

    table = np.arange(24.0).reshape(3, 2, 4)
    results = {
        "numpy": table,
        "strided": table.astype("i2").transpose(0, 2, 1),
        "scores": table[:, 0, 0],
        "text": np.array([["a", "bc"], ["d", ""], ["", "e"]]),
        "large": np.repeat(table, 1 << 14, axis=1),
        "empty": table[:, :0],
        "torch": torch.tensor(table).bfloat16().mT.requires_grad_(),
        "torch scores": torch.arange(3),
        "torch large": torch.tensor(table).repeat(1, 1 << 14, 1),
        "list": [None, (1, 2), "three"],
    }

    def run(names):
        return results[names[0]] if names[0] else {**results, "inner": {"list": [7, 8, 9]}}

    def is_row(found, name, at):
        wanted = results[name][at]
        if isinstance(wanted, torch.Tensor):
            return found.dtype == wanted.dtype and torch.equal(found, wanted) and not found.requires_grad
        forms = [(type(it), getattr(it, "dtype", None)) for it in (found, wanted)]
        return forms[0] == forms[1] and np.array_equal(found, wanted)

    with oakum.Service(lambda device: Held(oakum.batched(run))) as service:
        for name in results:
            rows = outcomes(together(service, tmp_path, each(name, name, name)))
            assert [is_row(row, name, at) for at, row in enumerate(rows)] == [True] * 3, name
        for at, record in enumerate(outcomes(together(service, tmp_path, each("", "", "")))):
            assert record.pop("inner") == {"list": 7 + at}
            assert [name for name in results if not is_row(record[name], name, at)] == []


@on_the_cpu
@tidy
def test_a_result_that_does_not_fit_fails_its_whole_batch_and_is_not_halved(tmp_path):
    import threading

    import numpy as np

    wrong = {
        "a list of 2": lambda: [1, 2],
        "a tuple": lambda: (1, 2, 3, 4),
        "an array of shape (2, 4)": lambda: np.zeros((2, 4)),
        "an array of shape ()": lambda: np.zeros(()),
        "one generator": lambda: (number for number in range(4)),
        "one NoneType": lambda: None,
        "one str": lambda: "abcd",
        "a tuple under 'b'": lambda: {"a": [1] * 4, "b": (1,) * 4},
        "entries": lambda: {"a": [1, KeyError("own"), threading.Lock(), 4]},
    }

    def run(names):
        tally(tmp_path / "runs")
        return wrong[names[0]]()

    with oakum.Service(lambda device: Held(oakum.batched(run))) as service:
        for words in list(wrong)[:-1]:
            errors = outcomes(together(service, tmp_path, each(*[words] * 4)))
            assert all(f"returned {words} for a batch of 4 requests" in str(error) for error in errors), (
                errors
            )
        first, own, stuck, last = outcomes(together(service, tmp_path, each(*["entries"] * 4)))
        assert (first, repr(own), type(stuck), last) == ({"a": 1}, "KeyError('own')", TypeError, {"a": 4})
        with raises(TypeError, "is batched, so it cannot stream"):
            list(service.method("run").stream("entries"))
    assert len(lines(tmp_path / "runs")) == len(wrong)


@on_the_cpu
@tidy
def test_threads_tasks_forks_and_other_programs_share_batches():
    with serving(load="service.test_batches:load_sizes") as server, oakum.connect(server.path) as client:
        client.wait_ready(LONG)

        def ask(who, call):
            met, deadline, chance = set(), time.monotonic() + LONG, random.Random(who)
            while not os.path.exists(f"{server.folder}/stop") and time.monotonic() < deadline:
                own, batch = call(who)
                assert own == who
                if len(met) < 4 == len(met := met | set(batch)):
                    tally(f"{server.folder}/met", who)
                time.sleep(chance.uniform(0, 0.01))  # Or they would fall into step, in two groups.
            return len(met)

        _, forked = in_fork(lambda: ask("fork", client))
        other = oakum.connect(server.path)
        callers = {"thread": client, "task": lambda who: asyncio.run(client.acall(who)), "other": other}
        asked = [start(ask, who, call) for who, call in callers.items()]
        wait_until(lambda: len(lines(f"{server.folder}/met")) == 4, LONG)
        tally(f"{server.folder}/stop")
        assert min(forked(), *(future.result(LONG) for future in asked)) == 4
        other.close()
        shown = command("status", "--socket", server.path).stdout
        assert f"{client.health().batches} batches, of {client.health().batch_size:.1f} on average" in shown


@on_the_cpu
@tidy
def test_map_and_acall_keep_batches_full_and_each_caller_gets_its_own_answer():
    async def many(service):
        async def caller(number):
            return [(await service.acall((number, turn)))[0] for turn in range(20)]

        return await asyncio.gather(*map(caller, range(100)))

    with oakum.Service(load_sizes).wait_ready(LONG) as service:
        mapped = list(service.map(range(2000)))
        assert [item for item, _ in mapped] == list(range(2000))
        assert max(len(batch) for _, batch in mapped) == 32
        assert asyncio.run(many(service)) == [[(number, turn) for turn in range(20)] for number in range(100)]
        health = service.health()
        assert (round(health.batches * health.batch_size), health.completed, health.running) == (
            4000,
            4000,
            0,
        )


@on_the_cpu
@tidy
def test_max_wait_holds_a_batch_until_it_is_full_and_a_cancelled_request_never_runs():
    def load(device):
        return oakum.batched(company, max_size=3, max_wait=3600, key=str.isupper)

    with oakum.Service(load).wait_ready(LONG) as service:
        futures = {text: service.submit(text) for text in "aAb"}
        assert futures.pop("b").cancel()
        futures |= {text: service.submit(text) for text in "BC"}
        assert (futures["A"].result(LONG), futures["a"].done()) == (tuple("ABC"), False)
        assert outcomes([futures["a"], service.submit("c"), service.submit("d")]) == [tuple("acd")] * 3
    with oakum.Service(lambda device: oakum.batched(company, max_wait=0.2)).wait_ready(LONG) as service:
        began = time.monotonic()
        assert service("lone") == ("lone",)
        assert time.monotonic() - began >= 0.2


@on_the_cpu
@tidy
def test_a_worker_that_is_filling_a_batch_or_has_a_free_thread_is_not_busy(tmp_path):
    with oakum.Service(lambda device: oakum.batched(company, max_size=3, max_wait=3600), wait=0) as service:
        service.wait_ready(LONG)
        assert outcomes([service.submit(text) for text in "abc"]) == [tuple("abc")] * 3
    gate = Gate(tmp_path)
    with oakum.Service(lambda device: oakum.batched(gate.hold), concurrency=2, wait=0) as service:
        futures = [service.wait_ready(LONG).submit(1)]
        gate.await_arrivals()
        futures += [service.submit(2), service.submit(3)]
        assert type(futures.pop().exception(LONG)) is oakum.Busy
        gate.open()
        assert outcomes(futures) == [1, 2]


@on_the_cpu
@tidy
def test_ctrl_c_kills_a_stuck_worker_that_only_has_others_waiting(tmp_path):
    import signal
    import threading

    quietly()
    gate, main = Gate(tmp_path), threading.main_thread().ident

    def interrupt():
        gate.await_arrivals()
        ahead = service.submit("ahead")
        service.wait_ready(LONG)
        signal.pthread_kill(main, signal.SIGINT)
        return ahead.result(LONG)

    with oakum.Service(
        lambda device: oakum.batched(lambda items: items if items[0] else gate.hold())
    ) as service:
        other = start(interrupt)
        with raises(KeyboardInterrupt):
            service("")
        assert other.result(LONG) == "ahead"


@pytest.mark.parametrize("decorator", ["batched", "guard"])
def test_a_scripts_classes_may_have_decorated_methods(decorator):
    script = f"""
        import oakum
        SUFFIX = "!"

        class Top:
            @oakum.{decorator}
            def run(self, items):
                return items

        def load(device):
            class Inner:
                suffix = SUFFIX

                @oakum.{decorator}
                def run(self, items):
                    return [self.suffix]

            return Inner()

        class Proxy(Top):
            def __getattribute__(self, name):
                return str.upper if name == "run" else super().__getattribute__(name)

        for each in (lambda device: Top(), load, lambda device: Proxy()):
            with oakum.Service(each) as service:
                print(*service.method("run")("a"))
    """
    assert run_python(script).stdout.split() == ["a", "!", "A"]


@pytest.mark.parametrize("places", [{"workers": 2, "devices": [0]}, {"devices": "all"}])
@isolated(gpus=2)
@tidy
def test_a_request_that_was_sent_ahead_can_be_cancelled_time_out_or_move_to_an_idle_worker(places, tmp_path):
    quietly()
    first, second = Gate(tmp_path, "first"), Gate(tmp_path, "second")

    @oakum.batched
    def run(items):
        return [
            item.hold() if isinstance(item, Gate) else tally(tmp_path / "ran", item) and os.getpid()
            for item in items
        ]

    with oakum.Service(lambda device: run, **places).wait_ready(LONG) as service:
        for gate in (first, second):
            service.submit(gate)
            gate.await_arrivals()
        ahead = [service.submit(number) for number in range(8)]
        wait_until(lambda: service.health().running == 10)
        assert ahead.pop().cancel()
        with raises(oakum.Busy, "wait=0.05"):
            service.options(wait=0.05)("impatient")
        second.open()
        assert set(outcomes(ahead)) == set(second.arrivals())
        first.open()
    assert sorted(lines(tmp_path / "ran")) == list("0123456")


@on_the_cpu
@tidy
def test_a_busy_batched_method_does_not_starve_another(tmp_path):
    with oakum.Service(lambda device: Held(load_sizes(device))).wait_ready(LONG) as service:
        flood = service.method("run").map(range(10**9))
        gate, _ = Gate(tmp_path), next(flood)
        gate.open()
        other = service.method("hold").submit(gate)
        assert any(other.done() for _ in zip(range(2000), flood, strict=False))
        flood.close()


@on_the_cpu
@tidy
def test_what_a_batch_of_several_says_goes_to_the_owner_and_never_to_a_client(tmp_path):
    def run(items):
        logging.getLogger("model").warning("saw %s", items)
        return items

    def as_a_client():
        heard.clear()
        outcomes(together(service, tmp_path, each("a", "b")))
        service.method("run")("alone")
        return heard

    heard = keep_logs()
    with oakum.Service(lambda device: Held(oakum.batched(run))).wait_ready(LONG) as service:
        assert in_fork(as_a_client)[1]() == ["saw ['alone']"]
        wait_until(lambda: heard == ["saw ['a', 'b']"])


@on_the_cpu
@tidy
def test_a_wrapper_that_hides_a_batched_function_is_reported_once():
    heard = keep_logs()
    with oakum.Service(lambda device: lambda number: doubled(number), warmup=(0,)) as service:
        assert (service(1), service(2)) == (2, 4)
    assert ["doubled is batched, but a request called it directly" in text for text in heard] == [True]


@on_the_cpu
@tidy
def test_warmup_runs_a_lone_request_and_a_full_batch_and_reports_a_wrong_result(tmp_path):
    quietly()

    def run(texts):
        tally(tmp_path / "sizes", len(texts))
        return [text.pop() for text in texts][: 1 if texts[0] else None]

    def load(device):
        return oakum.batched(run, max_size=20, size=lambda text: 4)

    with oakum.Service(load, warmup=(["a"],)).wait_ready(LONG):
        assert lines(tmp_path / "sizes") == ["1", "5"]
    with oakum.Service(load, warmup=(["a", "b"],)) as service, raises(oakum.Unavailable, "a list of 1"):
        service.wait_ready(LONG)


@isolated
@tidy
def test_under_a_limit_a_standby_is_not_given_the_memory_of_a_full_batch():
    def load(device):
        return oakum.batched(
            lambda items: [oakum.allocate(len(items) * 4 * MIB).size] * len(items), max_size=10
        )

    with oakum.Service(load, limit="64MiB", standby=1, warmup=(0,)).wait_ready(LONG) as service:
        assert len(list(service.map(range(50)))) == 50
        assert (service.health().state, service.health().splits) == ("ready", 0)


@on_the_cpu
@tidy
def test_large_arguments_are_each_requests_own_in_every_run(tmp_path):
    import numpy as np

    quietly()
    kept = []

    def run(frames):
        sums = [int(frame.sum()) for frame in frames]
        kept.extend(frames[:1])
        for frame in frames[1:]:
            frame += 1
        if 3 * MIB in sums and len(frames) > 1:
            raise ValueError
        return [(total, {int(each.min()) == int(each.max()) for each in kept}) for total in sums]

    with oakum.Service(lambda device: Held(oakum.batched(run, max_size=4))) as service:
        for _ in range(2):
            frames = [np.full(MIB, shade, "u1") for shade in range(10)]
            assert outcomes(together(service, tmp_path, each(*frames))) == [
                (shade * MIB, {True}) for shade in range(10)
            ]


@on_the_cpu
@tidy
def test_sizes_and_isolations_reach_health_events_metrics_and_the_timeline(tmp_path):
    from prometheus_client import CollectorRegistry

    from oakum.integrations.prometheus import Collector

    events, registry = quietly(), CollectorRegistry()
    run = oakum.batched(lambda numbers: [1 / number for number in numbers])
    with oakum.record(tmp_path / "trace.json"), oakum.Service(lambda device: Held(run)) as service:
        registry.register(Collector(model=service, memory=False))
        found = outcomes(together(service, tmp_path, each(1, 2, 4, 5, 0, 8, 10, 20)))
        assert (found[:4], type(found[4]), found[5:]) == (
            [1, 0.5, 0.25, 0.2],
            ZeroDivisionError,
            [0.125, 0.1, 0.05],
        )
        health = service.health()
        assert (health.batches, health.batch_size, health.isolations, health.failed) == (3, 7 / 3, 1, 1)
        names = ("isolations_total", "batch_size_sum", "batch_size_count")
        assert [registry.get_sample_value(f"oakum_service_{name}", {"model": "model"}) for name in names] == [
            1,
            7,
            3,
        ]
    assert [(event.kind, event.reason, event.details) for event in events] == [
        ("isolate", "exception", {"requests": 8})
    ]
    records = json.loads((tmp_path / "trace.json").read_text())
    assert [each["args"].get("batch") for each in records if each["ph"] == "b"] == [
        None,
        4,
        4,
        4,
        4,
        None,
        1,
        2,
        2,
    ]
    assert "isolate: exception" in [each["name"] for each in records]


@pytest.mark.parametrize("size", [8, 300_000])
@pytest.mark.parametrize("how", ["map", "acall"])
@on_the_cpu
@tidy
def test_the_requests_of_a_busy_client_share_packets_and_each_keeps_its_arguments(how, size):
    import numpy as np

    from oakum.service.client.connection import Connection

    def load(device):
        return oakum.batched(
            lambda arrays: [{int(each.min()), int(each.max())} for each in arrays], max_size=32
        )

    async def gather(items):
        return await asyncio.gather(*map(service.acall, items))

    items = [np.full(size, number, "u1") for number in range(100)]
    with (
        oakum.Service(load).wait_ready(LONG) as service,
        mock.patch.object(Connection, "post", autospec=True, side_effect=Connection.post) as post,
    ):
        os.kill(worker := service.health().workers[0].pid, signal.SIGSTOP)  # So that requests pile up.
        threading.Thread(
            target=lambda: (
                wait_until(lambda: service.health().running >= 64),
                os.kill(worker, signal.SIGCONT),
            )
        ).start()
        answers = list(service.map(items)) if how == "map" else asyncio.run(gather(items))
    assert answers == [{number} for number in range(100)]
    assert max(len(getattr(call.args[1], "requests", ())) for call in post.call_args_list) == 16


@on_the_cpu
@tidy
def test_a_map_holds_back_no_item_while_its_source_waits():
    def source():
        yield from range(40)
        os.kill(worker, signal.SIGCONT)
        wait_until(lambda: service.health().completed == 40)

    with oakum.Service(lambda device: oakum.batched(lambda items: items, max_size=32)).wait_ready(
        LONG
    ) as service:
        os.kill(worker := service.health().workers[0].pid, signal.SIGSTOP)
        assert list(service.map(source())) == list(range(40))
