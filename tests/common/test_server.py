"""No client of the metrics port can take threads, descriptors or the probes from a daemon."""

import os
import resource
import socket
import threading
import time
from contextlib import ExitStack, closing, suppress

import pytest

from common.runtime.server import MAX_CONNECTIONS, MAX_REQUEST, Server, verdict
from lab.host import AGENT, Host
from lab.process import free_port
from lab.wait import until

FLOOD = 1500
OPENINGS = {"idle": b"", "half-sent": b"GET /metrics HTTP/1.1\r\nHost: "}
LARGE = bytes(6 << 20)  # more than the kernel buffers for a client that does not read


@pytest.fixture
def connect():
    """Opens a connection to a loopback port, and sends something. All are closed when the test ends."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(limits[0], 2 * FLOOD), limits[1]))
    with ExitStack() as opened:

        def connect(port, data=b""):
            client = opened.enter_context(socket.create_connection(("127.0.0.1", port), timeout=60))
            client.sendall(data)
            return client

        yield connect
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def serve(routes, **options):
    server = Server(f"127.0.0.1:{(port := free_port())}", {"/healthz": lambda: verdict([]), **routes}, **options)
    threading.Thread(target=server.run, daemon=True).start()
    return port


def get(route):
    return f"GET {route} HTTP/1.1\r\nHost: test\r\n\r\n".encode()


def reply(client):
    with client.makefile("rb") as stream:
        head, _, body = stream.read().partition(b"\r\n\r\n")
    return int(head.split()[1]), body


def count(process, what):
    return len(os.listdir(f"/proc/{process.child.pid}/{what}"))


@pytest.mark.parametrize("opening", OPENINGS)
def test_an_agent_wipes_and_answers_through_a_flood(plane, cluster, disks, unique, connect, tmp_path, opening):
    cluster.add_node(unique)
    cluster.add_class(unique)
    with closing(Host(tmp_path / "host", unique, plane.kubeconfig, unique)) as host:
        mount = disks.tmpfs(host.discovery_folder("main") / "a")
        host.configure({"storageClassMap": {unique: {"hostDir": mount.parent}}})
        agent = host.start_agent(command=["prlimit", "--nofile=256", *AGENT])
        agent.wait_ready()

        def offered():
            return [pv for pv in cluster.volumes(unique) if pv.phase == "Available" and not pv.claim]

        cluster.bind("data", *until(offered))
        (mount / "secret").touch()
        threads, descriptors = count(agent, "task"), count(agent, "fd")
        for _ in range(FLOOD):
            with suppress(ConnectionError):  # The agent may drop one before it has sent anything.
                connect(agent.port, OPENINGS[opening])
        assert agent.get("/healthz") == (200, "ok\n")
        assert count(agent, "task") < threads + 10
        assert count(agent, "fd") < descriptors + MAX_CONNECTIONS + 10
        cluster.release("data")
        until(offered, "the volume to be wiped and offered")
        assert not (mount / "secret").exists()


def test_clients_that_do_not_read_keep_nobody_waiting(connect):
    port = serve({"/metrics": lambda: (200, "text/plain", LARGE)})
    for _ in range(MAX_CONNECTIONS + 10):
        connect(port, get("/metrics"))
    assert reply(connect(port, get("/healthz"))) == (200, b"ok\n")
    assert reply(connect(port, get("/metrics?name=a"))) == (200, LARGE)


def test_a_route_that_hangs_takes_one_thread_and_holds_up_no_other(connect):
    calls, go_on = [], threading.Event()

    def hang():
        calls.append(None)
        go_on.wait()
        return verdict([f"call {len(calls)}"])

    port = serve({"/metrics": hang})
    first = connect(port, get("/metrics"))
    until(lambda: calls)
    later = [connect(port, get("/metrics")) for _ in range(10)]
    for _ in range(2 * MAX_CONNECTIONS):
        connect(port)
    assert reply(connect(port, get("/healthz"))) == (200, b"ok\n")
    assert len(calls) == 1
    go_on.set()
    assert reply(first) == (503, b"call 1\n")
    assert {reply(client) for client in later} == {(503, b"call 2\n")}


def test_odd_requests_and_a_failing_route_get_an_answer(connect):
    port = serve({"/broken": lambda: 1 / 0})
    statuses = {
        get("/broken"): 500,
        get("/other"): 404,
        b"POST /healthz HTTP/1.1\r\n\r\n": 501,
        b"\xff\r\n\r\n": 400,
        b"\r\n\r\n": 400,
        b"x" * MAX_REQUEST: 431,
        b"GET /healthz HTTP/1.0\n\n": 200,
    }
    assert {request: reply(connect(port, request))[0] for request in statuses} == statuses

    in_pieces = connect(port, get("/healthz")[:-1])
    assert reply(connect(port, get("/healthz")))[0] == 200
    in_pieces.sendall(b"\n")
    assert reply(in_pieces)[0] == 200


def test_a_silent_client_is_dropped_and_then_the_server_sleeps(connect):
    others = set(threading.enumerate())
    port = serve({}, patience=0.2)
    (thread,) = [thread for thread in set(threading.enumerate()) - others if thread.name.endswith("(run)")]
    connect(port).close()
    with pytest.raises(ConnectionResetError):
        connect(port).recv(1)

    clock = time.pthread_getcpuclockid(thread.ident)

    def sleeps():
        before = time.clock_gettime_ns(clock)
        time.sleep(0.6)
        return time.clock_gettime_ns(clock) == before

    until(sleeps, "the server's thread to use no CPU")
