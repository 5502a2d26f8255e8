import importlib
import logging
import socket
from dataclasses import replace
from types import SimpleNamespace

import pytest

from spark_llm import InferenceError
from spark_llm.execution import plan
from spark_llm.serving.driver import progress
from spark_llm.serving.driver.backends import Capacity
from spark_llm.serving.driver.checks.report import CheckReport, Finding
from spark_llm.serving.driver.control import listener
from spark_llm.serving.driver.error_rates import ErrorRates
from spark_llm.serving.driver.monitor import Quota
from spark_llm.spark import session_settings
from spark_llm.spark.query_plans import QueryFacts, StageFacts
from spark_llm.spark.settings import ClusterSettings
from spark_llm.stats import Counts, ErrorRate
from spark_llm.transport import driver_link
from spark_llm.transport.driver_link import Envelope, QuotaRequest, ServerStatus, TaskEnd
from spark_llm.transport.messages import ServerInfo


@pytest.mark.parametrize("servers", [1, 8, 1000])
def test_a_billion_rows_use_every_slot_and_bring_a_bounded_sample_to_the_driver(servers):
    tasks = plan.task_count(plan.Load(10**9, 6000, 1.0), Capacity(servers, 2 * servers, 256, 384))
    each = session_settings.for_requests(6000, tasks)["spark.sql.execution.rangeExchange.sampleSizePerPartition"]
    assert tasks % (2 * servers) == 0
    assert tasks * int(each) <= 200_000


def test_the_driver_hears_only_signed_fresh_messages():
    link, heard = listener.open_link(ClusterSettings({"spark.master": "local"})), []
    listener.receive(link, lambda message: heard.append(message.holds) or {"ok": True})
    assert link.ask(QuotaRequest("t", 9, 1), dict) == {"ok": True}
    assert replace(link, secret=b"wrong").ask(QuotaRequest("t", 9, 2), dict) is None
    replayed = driver_link.seal(link.secret, Envelope(link.recipient, QuotaRequest("t", 9, 3)), b"an old nonce\n")
    for line in (replayed, b"\x80\x04junk\n"):
        with socket.create_connection((link.host, link.port)) as connection, connection.makefile("rb") as reader:
            reader.readline()
            connection.sendall(line)
            assert reader.readline() == b""
    assert heard == [1]
    assert repr(link.secret) not in repr(link)


def test_the_error_rate_is_judged_over_a_whole_stage():
    rates = ErrorRates(lambda query: QueryFacts(), lambda stage: StageFacts(0, stage, 2, 2, stage))
    assert not rates.of_stage(TaskEnd("u", 0, 1, 0, 0, ErrorRate(0.1, 10, 10, "e"))).is_too_high
    assert not rates.of_stage(TaskEnd("u", 0, 1, 1, 1, ErrorRate(0.1, 90, 0))).is_too_high
    assert not rates.of_stage(TaskEnd("u", 0, 2, 0, 2, ErrorRate(0.1, 10, 10, "e"))).is_too_high
    with pytest.raises(InferenceError, match="10 of 10 rows"):
        rates.of_unfinished_stages()[0].check()


def test_tasks_never_hold_more_of_an_endpoint_than_its_concurrency():
    quota, holds = Quota(), {"a": 0, "b": 0, "c": 0}
    for task in "aabcabcabc":
        holds[task] = quota.grant(QuotaRequest(task, 9, holds[task])).requests
        assert sum(holds.values()) <= 9
    assert holds == {"a": 3, "b": 3, "c": 3}


def test_progress_is_a_log_line_or_in_a_terminal_a_bar(monkeypatch, caplog, capsys):
    importlib.import_module("ipykernel")  # as PySpark does, in a notebook or not
    monkeypatch.setattr(progress, "LOG_INTERVAL", 0)
    counts = Counts()
    watcher = progress.Progress(counts, list)
    with caplog.at_level(logging.INFO, "spark_llm"), watcher.towards(1000, "ours"):
        counts.add({"rows": 250, "completion_tokens": 10, "error.too_long": 2}, "ours")
        counts.add({"rows": 99}, "another")
        watcher.update(now=True)
    assert caplog.messages[0].startswith("250 of 1,000 rows")
    assert "tokens/s, 2 errors" in caplog.messages[0]
    assert caplog.messages[0].endswith(" left")
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    with watcher.towards(40, "next"):
        counts.add({"rows": 40}, "next")
    assert "40/40" in capsys.readouterr().err


def test_text_stays_text_in_a_notebooks_table():
    assert "<script>" not in CheckReport((Finding("error", "<script>x</script>", "model"),))._repr_html_()


@pytest.mark.parametrize(("rows_of_the_second", "is_called_idle"), [(50, False), (0, True)])
def test_a_server_whose_first_task_starts_late_is_not_called_idle(
    monkeypatch, caplog, rows_of_the_second, is_called_idle
):
    counts = Counts()
    servers = [ServerStatus(name, name, "host", "ready", ServerInfo("m"), Counts(), [], 0, "") for name in "ab"]
    watcher = progress.Progress(counts, lambda: servers)
    for second, server, rows in [(100, 0, 50), (110, 1, 0), (120, 1, rows_of_the_second), (200, 1, 0)]:
        monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda second=second: second))
        counts.add({"rows": rows})
        servers[server].requests += rows
        watcher.update()
    assert ("1 of 2 servers were idle" in caplog.text) == is_called_idle


@pytest.mark.parametrize(
    ("shares_work", "backlog_seconds", "busy", "idle"),
    [(False, 0, 1, 39), (True, 0.5, 1, 0), (True, 20, 17, 23), (False, 20, 40, 0)],
)
def test_the_progress_line_names_the_repartition_where_sharing_has_not_helped(
    monkeypatch, caplog, shares_work, backlog_seconds, busy, idle
):
    monkeypatch.setattr(progress, "LOG_INTERVAL", 0)
    servers = [ServerStatus(f"{n}", f"{n}", "host", "ready", ServerInfo("m"), Counts(), [], 1, "") for n in range(40)]
    for number, server in enumerate(servers):
        server.shares_work, server.requests = shares_work, 100 * (number < busy)
    servers[0].backlog_seconds = backlog_seconds
    with caplog.at_level(logging.INFO, "spark_llm"):
        progress.Progress(Counts({"rows": 5000}), lambda: servers).update()
    (line,) = caplog.messages
    advice = f"; {idle} of 40 servers are idle, and df.repartition(80) would use them" if idle else ""
    assert line.endswith(f"0 errors{advice}")


def test_a_busy_port_for_heartbeats_is_not_silent(caplog):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert (
            listener.open_link(ClusterSettings({"spark.master": "local", "spark.llm.driver.port": str(port)})) is None
        )
    assert f"cannot listen on spark.llm.driver.port={port}" in caplog.text
