"""The plugin reaches the server that kubectl does, as the same user and in the same namespace."""

import base64
import json
import os
import select
import socket
import socketserver
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from common.kube.api import Api
from common.kube.resources import Resource
from common.kube.transport import Transport
from common.runtime.clock import Clock
from kubectl_localpv import main
from kubectl_localpv.arguments import parse

WHO = Resource("authentication.k8s.io", "v1", "selfsubjectreviews", "SelfSubjectReview")
EXEC = "client.authentication.k8s.io/v1"


class Socks(socketserver.BaseRequestHandler):
    """A SOCKS5 proxy that takes every connection to the test's API server, and notes which name was asked for."""

    def handle(self):
        client = self.request

        def read(count):
            return client.recv(count, socket.MSG_WAITALL)

        read(read(2)[1])
        client.sendall(b"\x05\x00")
        assert read(4) == b"\x05\x01\x00\x03"  # This is a request to connect to a name.
        self.server.asked.append(read(read(1)[0] + 2)[:-2])
        with socket.create_connection(("127.0.0.1", self.server.upstream)) as upstream:
            client.sendall(b"\x05\x00\x00\x01" + bytes(6))
            while data := (source := select.select([client, upstream], [], [])[0][0]).recv(1 << 16):
                (upstream if source is client else client).sendall(data)


class Configs:
    """Writes kubeconfigs, and compares what kubectl and the plugin make of them."""

    def __init__(self, plane, cluster, folder, monkeypatch):
        self.plane, self.cluster, self.folder, self.monkeypatch = plane, cluster, folder, monkeypatch
        self.server = {"server": f"https://127.0.0.1:{plane.port}", "certificate-authority": str(plane.certificate)}
        for name in "KUBECONFIG", "KUBERNETES_SERVICE_HOST", "POD_NAMESPACE":
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HOME", str(folder))
        monkeypatch.chdir(folder)

    def write(self, file, name="", user=None, server=None, namespace=None, current=None):
        """One cluster, user and context, all called `name`. By default the user is a new account, named as the file."""
        path = self.folder / file
        name = name or path.name
        user = user or {"token": self.cluster.account(path.name)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": name if current is None else current,
            "clusters": [{"name": name, "cluster": self.server | (server or {})}],
            "users": [{"name": name, "user": user}],
            "contexts": [
                {"name": name, "context": {"cluster": name, "user": name, "namespace": namespace}},
                {"name": "blank", "context": None},
            ],
        }
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(config))
        return file

    def agreed(self, *files, flags=()):
        """The user and the namespace, after a check that kubectl is the same user."""
        self.monkeypatch.setenv("KUBECONFIG", os.pathsep.join(files))
        whoami = subprocess.run(["kubectl", "auth", "whoami", "-ojson", *flags], capture_output=True, text=True)
        assert whoami.returncode == 0, whoami.stderr
        session = main._connect(parse(["list", *flags]), None)
        user = session.api.create(WHO, {"metadata": {}})["status"]["userInfo"]
        assert user == json.loads(whoami.stdout)["status"]["userInfo"]
        return user["username"].rpartition(":")[2], session.namespace


@pytest.fixture
def configs(plane, cluster, tmp_path, monkeypatch):
    return Configs(plane, cluster, tmp_path, monkeypatch)


def test_files_are_merged_as_kubectl_merges_them(configs):
    a, b = configs.write("a", namespace="first"), configs.write("b", namespace="second")
    same_names, no_current = configs.write("c", name="a"), configs.write("d", current="")
    Path("empty").touch()
    configs.write(".kube/config")
    with_colon = configs.write("e:f", user={"token": configs.plane.token})
    for files, flags, expected in [
        ((a, b), (), ("a", "first")),
        ((b, a), (), ("b", "second")),
        ((a, b), ("--context=b",), ("b", "second")),
        ((a, b), ("--context=",), ("a", "first")),
        ((same_names, a), (), ("c", "default")),
        ((no_current, b, a), (), ("b", "second")),
        (("empty", "", "absent", a, no_current), (), ("a", "first")),
        ((a,), (f"--kubeconfig={with_colon}",), ("admin", "default")),
        ((), (), ("config", "default")),
    ]:
        assert configs.agreed(*files, flags=flags) == expected


def test_credentials_are_chosen_as_kubectl_chooses_them(configs):
    admin = {"token": configs.plane.token}
    Path("sub").mkdir()
    Path("sub/token").write_text(configs.cluster.account("filed") + "\n")
    reply = {"apiVersion": EXEC, "kind": "ExecCredential", "status": {"token": configs.cluster.account("issued")}}
    Path("sub/login").write_text('#!/bin/sh\necho "$REPLY_TEXT"\n')
    Path("sub/login").chmod(0o755)
    env = [{"name": "REPLY_TEXT", "value": json.dumps(reply)}]
    login = {"exec": {"apiVersion": EXEC, "command": "./login", "env": env, "interactiveMode": "Never"}}
    acting = {"as": "zoë", "as-uid": "7", "as-groups": ["x", "y"], "as-user-extra": {"example.com/why": ["a", "b"]}}
    inline = base64.b64encode(configs.plane.certificate.read_bytes()).decode()
    for user, server, flags, expected in [
        ({"tokenFile": "token"}, {}, (), "filed"),
        ({"tokenFile": "token"} | admin, {}, (), "filed"),
        (login, {}, (), "issued"),
        (login | admin, {}, (), "admin"),
        (admin | acting, {}, (), "zoë"),
        (admin | acting, {}, ("--as=bob",), "bob"),
        (admin, {}, ("--as", "bob", "--as-group=p", "--as-group", "q", "--as-uid=1"), "bob"),
        (admin, {"certificate-authority": None, "certificate-authority-data": inline}, (), "admin"),
        (admin, {"certificate-authority": "", "insecure-skip-tls-verify": True}, (), "admin"),
    ]:
        assert configs.agreed(configs.write("sub/config", user=user, server=server), flags=flags)[0] == expected


def test_a_socks_proxy_is_used_and_resolves_the_name(configs):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Socks) as proxy:
        proxy.daemon_threads, proxy.asked, proxy.upstream = True, [], configs.plane.port
        threading.Thread(target=proxy.serve_forever, args=(0.05,), daemon=True).start()
        server = {
            "server": f"https://localhost:{configs.plane.port}",
            "tls-server-name": "127.0.0.1",
            "proxy-url": f"socks5://127.0.0.1:{proxy.server_address[1]}",
        }
        configs.monkeypatch.setenv("NO_PROXY", "localhost")
        assert configs.agreed(configs.write("a", server=server))[0] == "a"
        proxy.shutdown()
    assert proxy.asked[-2:] == [b"localhost"] * 2  # The first of these is kubectl's, and the second the plugin's.


def test_in_a_pod_a_kubeconfig_comes_before_the_service_account_except_for_a_daemon(configs, disks):
    folder = disks.tmpfs(Path("/var/run").resolve()) / "secrets/kubernetes.io/serviceaccount"
    folder.mkdir(parents=True)
    (folder / "ca.crt").write_bytes(configs.plane.certificate.read_bytes())
    (folder / "namespace").write_text("of-the-pod")
    (folder / "token").write_text(configs.cluster.account("pod"))
    configs.monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    configs.monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(configs.plane.port))
    assert configs.agreed() == configs.agreed("absent") == ("pod", "of-the-pod")

    configs.write(".kube/config", user={"token": configs.plane.token})
    assert configs.agreed() == ("admin", "of-the-pod")
    listing = subprocess.run(["kubectl", "get", "limitranges"], capture_output=True, text=True)
    assert "in of-the-pod namespace" in listing.stderr
    daemon = Api(Transport("test", Clock()), Clock())
    assert daemon.create(WHO, {"metadata": {}})["status"]["userInfo"]["username"].endswith(":pod")


def test_a_failure_shows_the_credential_plugins_words_and_never_a_secret(configs):
    program = "import sys; sys.exit('log in again')"
    failing = {"exec": {"apiVersion": EXEC, "command": sys.executable, "args": ["-c", program]}}
    Path("token").write_text("s3cret\nmore\n")
    for user, server, words in [
        (failing, {}, "log in again\nerror: "),
        ({"tokenFile": "token"}, {}, "its token has a line break"),
        ({"token": "x"}, {"proxy-url": "ftp://me:s3cret@127.0.0.1"}, "the proxy's address"),
    ]:
        command = ["kubectl-localpv", "list", "--kubeconfig", configs.write("a", user=user, server=server)]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 1
        assert words in done.stderr
        assert "s3cret" not in done.stderr
        assert "Traceback" not in done.stderr


def test_the_user_to_act_as_is_repeated_in_suggested_commands(sandbox):
    volume = sandbox.held(sandbox.node("a"))
    assert 'User "bob" cannot list' in sandbox.run("list", "--as=bob").error
    out = sandbox.run("--as-group=system:masters", "explain", f"pv/{volume}", "--as=bob", "--as-group=db").ok
    assert out.splitlines()[-1].endswith("--as=bob --as-group=system:masters --as-group=db")


def test_it_runs_without_what_only_linux_has(sandbox):
    program = """
import signal, sys, time
del time.CLOCK_BOOTTIME, time.clock_gettime, signal.SIGPIPE
sys.modules.update(dict.fromkeys(["fcntl", "termios", "resource", "inotify_simple"]))
from kubectl_localpv.main import main
sys.exit(main())
"""
    volume = sandbox.volume(sandbox.node("a"))
    done = subprocess.run([sys.executable, "-c", program, "list"], env=sandbox.env, capture_output=True, text=True)
    assert volume in done.stdout, done.stderr
