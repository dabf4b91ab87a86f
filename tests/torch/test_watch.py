"""Reports from passes that the app makes itself."""

import asyncio
import copy
import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from logging.handlers import BufferingHandler

import pytest
import torch
from models import assert_same_report, cnn, mlp
from prometheus_client import CollectorRegistry

import rangead
from rangead.integrations.prometheus import Collector


@pytest.fixture
def guard(method):
    return rangead.fit(mlp(), torch.randn(600, 8), method=method)


def fail(_):
    raise KeyError("the callback's own")


def test_each_pass_gives_the_report_of_a_guarded_call(guard):
    model, x, reports = guard.model, torch.randn(5, 8) * 3, []
    plain = model(x)
    with guard.watch(reports.append):
        assert torch.equal(model(x), plain) and torch.equal(model.forward(input=x), plain)
        expected = guard(x)[1]
        guard.report(x), guard.explain(x), copy.deepcopy(model)(x)  # these are not the app's passes
    model(x)
    assert len(reports) == 3 and "forward" not in vars(model)
    for report in reports:
        assert_same_report(report, expected, 0)


def test_threads_get_their_own_reports():
    guard, found = rangead.fit(cnn(), torch.randn(200, 3, 6, 6)), {}
    batches = [torch.randn(rows, 3, 6, 6) * rows for rows in range(1, 41)]
    with guard.watch(lambda report: found.update({len(report): report})), ThreadPoolExecutor(6) as pool:
        list(pool.map(guard.model, batches))
    for batch in batches:
        assert_same_report(found[len(batch)], guard(batch)[1], 0)


def test_a_local_watch_sees_its_own_task_alone(guard):
    async def request(rows):
        reports = []
        with guard.watch(reports.append, local=True):
            await asyncio.sleep(0)
            guard.model(torch.randn(rows, 8))
            await asyncio.to_thread(guard.model, torch.randn(rows, 8))
        return list(map(len, reports))

    async def serve():
        return await asyncio.gather(*map(request, (1, 2, 3)))

    assert asyncio.run(serve()) == [[1, 1], [2, 2], [3, 3]]


def test_an_async_callback_runs_on_the_loop_and_its_error_arrives(guard):
    threads = []

    async def note(report):
        threads.append(threading.get_ident())
        if len(report) == 2:
            fail(report)

    async def serve():
        async with guard.watch(note):
            for rows in (1, 2):
                await asyncio.to_thread(guard.model, torch.randn(rows, 8))

    with pytest.raises(KeyError, match="callback's own"):
        asyncio.run(serve())
    assert threads == [threading.get_ident()] * 2
    with pytest.raises(TypeError, match="event loop"):
        guard.watch(note)


@pytest.mark.parametrize("culprit", ["guard", "callback"])
def test_no_error_is_lost(guard, culprit, monkeypatch):
    model, x, handled, reports, log = guard.model, torch.randn(2, 8), [], [], BufferingHandler(9)
    monkeypatch.setattr(logging.getLogger("rangead"), "handlers", [log])
    if culprit == "guard":
        model[0].bias.data += 1
    callback, error = (fail, KeyError) if culprit == "callback" else (len, ValueError)
    plain = model(x)
    with guard.watch(callback) as watch, pytest.raises(error):
        model(x)
    with guard.watch(callback, on_error="log"):
        assert torch.equal(model(x), plain)
    with guard.watch(callback, reports.append, on_error=handled.append):
        assert torch.equal(model(x), plain)
    assert list(map(type, (*watch.errors, log.buffer[0].exc_info[1], *handled))) == [error] * 3
    assert len(reports) == (culprit == "callback")


def test_an_error_inside_a_hook_leaves_the_pass_whole(guard):
    x, errors = torch.randn(2, 3, 8), []
    with guard.watch(len, on_error=errors.append):
        output = guard.model(x)
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):  # the model's own
            guard.model(torch.randn(2, 7))
    assert torch.equal(output, guard.model(x)) and "batch first" in str(*errors)


def test_it_feeds_the_drift_alarm_and_prometheus(guard):
    registry, alarm = CollectorRegistry(), rangead.DriftAlarm(guard)
    registry.register(collector := Collector(guard))
    with guard.watch(alarm.update, collector.observe):
        for _ in range(5):
            guard.model(torch.randn(20, 8) * 3)
    assert alarm.drifted and alarm.seen == registry.get_sample_value("rangead_inputs_total") == 100
