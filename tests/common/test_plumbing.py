"""Flags, units, the work queue, Events, logs and the life of a daemon."""

import os
import pty
import subprocess
import sys
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.contract import names
from common.daemon import lease_settings
from common.kube.errors import Unavailable
from common.kube.events import Recorder, Subject
from common.kube.resources import CLAIMS
from common.kube.workqueue import WorkQueue
from common.runtime import flags
from common.runtime.clock import Clock
from common.runtime.errors import UsageError
from common.runtime.units import format_bytes, parse_bytes
from lab.process import Program
from lab.wait import stays, until


def parse(*words):
    parser = flags.Flags("program", "")
    parser.add_daemon_flags(("15s", "10s", "2s"), 5, 10)
    return parser.parse(words)


@pytest.mark.parametrize(
    ("words", "name", "value"),
    [
        ("-leader-elect-lease-duration 1m30s", "leader_elect_lease_duration", 90),
        ("--leader-elect-lease-duration=500ms", "leader_elect_lease_duration", 0.5),
        ("-leader-elect=false", "leader_elect", False),
        ("-leader-elect -v 2", "leader_elect", True),
        ("-v=4 -logtostderr --alsologtostderr=true -log_dir /x", "v", 4),
        ("-listen-address=", "listen_address", ""),
    ],
)
def test_flags_follow_gos_conventions(words, name, value):
    assert getattr(parse(*words.split()), name) == value


@pytest.mark.parametrize("words", ["-kube-api-qps=nan", "-kube-api-burst=0", "--metrics", "-leader-elect=maybe", "x"])
def test_bad_flags(words):
    with pytest.raises(UsageError, match="see program --help"):
        parse(words)


def test_the_leases_namespace(monkeypatch):
    monkeypatch.delenv("MY_NAMESPACE", raising=False)
    assert lease_settings(parse(), "credentials").namespace == "credentials"
    monkeypatch.setenv("MY_NAMESPACE", "pod")
    assert lease_settings(parse(), "credentials").namespace == "pod"
    assert lease_settings(parse("--leader-elect-resource-namespace=flag"), "credentials").namespace == "flag"
    assert lease_settings(parse("--leader-elect=0"), "credentials") is None


@given(st.integers(0, 1 << 62))
def test_sizes_survive_the_round_trip(count):
    assert parse_bytes(format_bytes(count)) == count


@given(st.lists(st.integers(1, 60), min_size=1, max_size=4).map(lambda parts: ".".join("a" * n for n in parts)))
def test_long_names_fit_a_label_and_stay_apart(name):
    assert len(value := names.label_value(name)) <= 63
    assert flags.is_object_name(value)
    assert value != names.label_value(name + "a")


def test_the_queue_gives_a_name_to_one_worker_and_runs_it_again_if_it_changed():
    queue, calls, gate = WorkQueue(Clock()), [], threading.Event()

    def reconcile(name):
        calls.append(name)
        if name == "slow":
            gate.wait()
        if name == "failing" and calls.count(name) < 3:
            raise Unavailable("down")

    for _ in range(3):
        threading.Thread(target=queue.work, args=(reconcile,), daemon=True).start()
    queue.add("later", 3600)
    queue.add("slow")
    until(lambda: calls == ["slow"])
    for name in ("slow", "slow", "failing"):
        queue.add(name)
    until(lambda: calls.count("failing") == 3)
    assert calls.count("slow") == 1
    gate.set()
    until(lambda: calls.count("slow") == 2)
    stays(lambda: len(calls) == 5, seconds=0.2)
    queue.add("later")
    until(lambda: "later" in calls)
    queue.close()


def test_a_repeated_event_is_recorded_once(cluster, unique):
    recorder, subject = Recorder(cluster.api, "test"), Subject(CLAIMS, "claim", unique, cluster.namespace)
    threading.Thread(target=recorder.run, daemon=True).start()
    for message in ("one", "one", "two"):
        recorder.warning(subject, "Reason", message)
    until(lambda: "two" in str(cluster.events(unique)))
    recorder.stop()
    assert sorted(event["message"] for event in cluster.events(unique)) == ["one", "two"]


def test_logs_on_a_terminal_are_readable_and_cannot_drive_it():
    program = "import structlog; from common.runtime import logs; logs.configure(); "
    program += "structlog.get_logger().info('a\\x1b]0;b')"
    ours, theirs = pty.openpty()
    subprocess.run([sys.executable, "-c", program], stderr=theirs, check=True)
    line = os.read(ours, 1000)
    assert b"a\\x1b]0;b" in line
    assert not line.startswith(b"{")


DAEMON = """
import sys, threading
from common.runtime import flags
from common.runtime.clock import Clock
from common.daemon import Daemon
parser = flags.Flags("program", "")
parser.add_daemon_flags(("15s", "10s", "2s"), 5, 10)
daemon = Daemon("program", "prefix", parser.parse(sys.argv[1:]), Clock())
for name in ("first", "second"):
    stop = threading.Event()
    daemon.add_loop(name, lambda name=name, stop=stop: stop.wait() and print("stopped", name, flush=True), stop.set)
def breaks():
    secret = "hunter" + "2"
    raise RuntimeError("broken")
daemon.add_loop("fragile", breaks)
sys.exit(daemon.run())
"""


def test_a_dead_loop_fails_healthz_and_a_stop_is_ordered(plane, tmp_path):
    program = Program([sys.executable, "-c", DAEMON, f"--kubeconfig={plane.kubeconfig}"], tmp_path / "daemon.log")
    until(lambda: program.get("/healthz") == (503, "the fragile loop has died; see the log\n"))
    assert program.metric("prefix_build_info") == 1
    assert program.stop() == 0
    assert program.log().endswith("stopped second\nstopped first\n")
    assert "hunter2" not in program.log()
