"""Credentials of each kind, and how the client treats what the server answers."""

import base64
import json
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from common.kube.api import Api
from common.kube.errors import Conflict, Forbidden, NotLeading, Unavailable
from common.kube.resources import CONFIG_MAPS, NODES, Resource
from common.kube.transport import Transport
from common.runtime.clock import Clock
from common.runtime.errors import UsageError
from common.runtime.pacing import RateLimit
from lab.cluster import SERVICE_ACCOUNTS
from lab.proxy import Proxy
from lab.wait import until

WHO = Resource("authentication.k8s.io", "v1", "selfsubjectreviews", "SelfSubjectReview")


class SkippingClock(Clock):
    """Sleeping takes no time."""

    def __init__(self):
        self.slept = []

    def monotonic(self):
        return sum(self.slept)

    def sleep(self, seconds):
        self.slept.append(seconds)


def connect(kubeconfig="", **options):
    clock = SkippingClock()
    return Api(Transport("test", clock, str(kubeconfig)), clock, **options)


def whoami(api):
    return api.create(WHO, {"metadata": {}})["status"]["userInfo"]["username"].rpartition(":")[2]


@pytest.fixture
def proxied(plane, proxy, tmp_path):
    return plane.write_kubeconfig(tmp_path / "kubeconfig", server=proxy.url)


def test_a_client_certificate(plane, tmp_path):
    request = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=carol -keyout key -out crt"
    )
    subprocess.run([*request.split(), "-CA", plane.certificate, "-CAkey", plane.key], cwd=tmp_path, check=True)
    user = {"client-certificate": "crt", "client-key-data": base64.b64encode((tmp_path / "key").read_bytes()).decode()}
    api = connect(plane.write_kubeconfig(tmp_path / "kubeconfig", user, namespace="storage"))
    assert (whoami(api), api.transport.namespace) == ("carol", "storage")


def test_an_exec_plugin_and_never_anonymous_when_it_fails(plane, tmp_path):
    version = "client.authentication.k8s.io/v1"
    reply = json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": {"token": plane.token}})

    def kubeconfig(program):
        plugin = {"apiVersion": version, "command": sys.executable, "args": ["-c", program]}
        return plane.write_kubeconfig(tmp_path / "kubeconfig", {"exec": plugin})

    assert whoami(connect(kubeconfig(f"print({reply!r})"))) == "admin"
    with pytest.raises(UsageError, match=r"credential plugin .* failed"):
        connect(kubeconfig("exit(1)"))


@pytest.mark.parametrize("source", ["service account", "token file"])
def test_a_rotated_token_is_picked_up(plane, cluster, disks, tmp_path, monkeypatch, source):
    folder = disks.tmpfs(Path("/var/run").resolve()) / "secrets/kubernetes.io/serviceaccount"
    folder.mkdir(parents=True)
    (folder / "ca.crt").write_bytes(plane.certificate.read_bytes())
    (folder / "namespace").write_text("storage")
    (folder / "token").write_text(cluster.account("first"))
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(plane.port))
    from_file = plane.write_kubeconfig(tmp_path / "kubeconfig", {"tokenFile": str(folder / "token")}, "storage")
    api = connect(from_file if source == "token file" else "")
    assert (whoami(api), api.transport.namespace) == ("first", "storage")

    (folder / "token").write_text(cluster.account("second"))
    cluster.delete(SERVICE_ACCOUNTS, "first", cluster.namespace)
    api.clock.sleep(2)
    until(lambda: whoami(api) == "second", pause=0.3)  # the server remembers a good token for 10 s


def test_rejected_credentials_are_read_again_only_once_however_slow_that_is(plane, tmp_path, monkeypatch):
    api = connect(plane.write_kubeconfig(tmp_path / "kubeconfig", {"token": "wrong"}))
    send, sent = api.transport.send, []

    def slowly(*request):
        api.clock.sleep(2)
        sent.append(request)
        assert len(sent) <= 2
        return send(*request)

    monkeypatch.setattr(api.transport, "send", slowly)
    with pytest.raises(Unavailable, match="rejects the credentials"):
        whoami(api)
    assert len(sent) == 2


def test_a_log_that_may_not_be_read_is_an_error(plane, cluster, tmp_path):
    api = connect(plane.write_kubeconfig(tmp_path / "kubeconfig", {"token": cluster.account("nobody")}))
    with pytest.raises(Forbidden, match='grant the verb "get" on "pods/log"'):
        api.log("agent", cluster.namespace, {})


@pytest.mark.parametrize("text", ["", "{", "[]", "a: b", "token: 'secret"])
def test_a_broken_kubeconfig_gets_one_line_that_quotes_nothing(tmp_path, text):
    (tmp_path / "kubeconfig").write_text(text)
    with pytest.raises(UsageError, match=r"^cannot use kubeconfig [^\n]*$") as raised:
        connect(tmp_path / "kubeconfig")
    assert "'secret" not in str(raised.value)


def test_a_reload_stays_with_the_context_and_the_server(plane, proxy, cluster, tmp_path):
    kubeconfig = plane.write_kubeconfig(tmp_path / "kubeconfig", {"token": "expired"})
    api = connect(kubeconfig)
    plane.write_kubeconfig(kubeconfig, server=proxy.url)
    api.clock.sleep(2)
    with pytest.raises(Unavailable, match="rejects the credentials"):
        whoami(api)
    assert proxy.requests == []

    config = json.loads(plane.write_kubeconfig(kubeconfig).read_text())
    kubeconfig.write_text(json.dumps(config | {"current-context": "another"}))
    api.clock.sleep(2)
    assert whoami(api) == "admin"


def test_a_plain_intermediate_ca_is_trusted_and_a_rotated_one_is_picked_up(plane, tmp_path):
    """Go accepts a CA that is not a root and has no key usage. Python 3.13's strict checks refuse the latter."""
    for name, rest in [
        ("root", ""),
        ("ca", "-CA root.crt -CAkey root.key"),
        ("server", "-CA ca.crt -CAkey ca.key -addext subjectAltName=IP:127.0.0.1"),
    ]:
        request = f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} {rest}"
        files = ["-keyout", f"{name}.key", "-out", f"{name}.crt"]
        subprocess.run([*request.split(), *files], cwd=tmp_path, check=True, capture_output=True)
    with closing(Proxy(plane)) as proxy:
        proxy.socket.context.load_cert_chain(tmp_path / "server.crt", tmp_path / "server.key")
        kubeconfig = plane.write_kubeconfig(tmp_path / "kubeconfig", server=proxy.url)
        api = connect(kubeconfig)
        kubeconfig.write_text(kubeconfig.read_text().replace(str(plane.certificate), "ca.crt"))
        api.clock.sleep(2)
        with pytest.raises(Unavailable, match="CERTIFICATE_VERIFY_FAILED"):
            whoami(api)
        assert whoami(api) == "admin"


def test_retry_after_is_honoured(proxied, proxy):
    api = connect(proxied)
    proxy.fail(".", 429, times=2, retry_after=3)
    assert whoami(api) == "admin"
    assert api.clock.slept == [3, 3]


def test_a_write_that_may_have_landed_is_sent_once(proxied, proxy, cluster):
    api = connect(proxied, timeout=1)
    proxy.fail("POST", 503, times=1, retry_after=1)
    with pytest.raises(Unavailable):
        api.create(CONFIG_MAPS, {"metadata": {"name": "a"}}, cluster.namespace)
    proxy.stall()
    with pytest.raises(Unavailable, match="timed out"):
        api.request("update", CONFIG_MAPS, "a", cluster.namespace, body={})
    until(lambda: len(proxy.requests) >= 2)
    assert len(proxy.requests) == 2


def test_a_guard_is_asked_again_after_waiting(proxied, proxy, cluster):
    api = connect(proxied)
    proxy.fail("POST", 429, times=1, retry_after=5)
    with pytest.raises(NotLeading):
        api.guarded(lambda: api.clock.monotonic() < 4).create(CONFIG_MAPS, {}, cluster.namespace)
    assert len(proxy.requests) == 1


def test_a_missing_permission_names_the_verb_and_resource(plane, cluster, tmp_path):
    api = connect(plane.write_kubeconfig(tmp_path / "kubeconfig", {"token": cluster.account("nobody")}))
    with pytest.raises(Forbidden, match='grant the verb "list" on "nodes" in a ClusterRole'):
        list(api.items(NODES))


def test_preconditions_and_odd_names(cluster):
    api, namespace = cluster.api, cluster.namespace
    uid = api.create(CONFIG_MAPS, {"metadata": {"name": "a"}}, namespace)["metadata"]["uid"]
    with pytest.raises(Conflict):
        api.delete(CONFIG_MAPS, "a", namespace, uid=uid, version=1)
    assert api.get(CONFIG_MAPS, "a?x=1", namespace) is None
    assert api.get(CONFIG_MAPS, "a", namespace)


def test_the_rate_limit_allows_a_burst_and_then_paces():
    clock = SkippingClock()
    limit = RateLimit(10, 3, clock)
    for _ in range(5):
        limit.wait()
    assert clock.slept == pytest.approx([0.1, 0.1])
