"""etcd, kube-apiserver and kube-controller-manager on loopback."""

import json
import secrets
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from common.kube.api import Api
from common.kube.documents import Json
from common.kube.errors import ApiError
from common.kube.resources import NAMESPACES
from common.kube.transport import Transport
from common.runtime.clock import Clock
from lab.binaries import find
from lab.etcd import Etcd
from lab.process import Process, free_port
from lab.wait import until

STORAGE_CONTROLLERS = ("persistentvolume-binder", "pv-protection", "pvc-protection")


class ControlPlane:
    def __init__(
        self, folder: Path, controllers: Sequence[str] = STORAGE_CONTROLLERS, scheduler: bool = False, resync: int = 1
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self.port = free_port()
        self.token = secrets.token_hex(16)
        self.certificate = folder / "server.crt"  # its own authority, also for client certificates
        self.key = folder / "server.key"
        self._processes: list[Process] = []
        self._make_credentials()
        self.kubeconfig = self.write_kubeconfig(folder / "admin.conf")
        self.api = Api(Transport("lab", Clock(), str(self.kubeconfig)), Clock(), timeout=60)

        self.etcd = Etcd(folder)
        self._processes.append(self.etcd)
        self.apiserver = self._start_apiserver()
        self.wait_ready()
        client = [f"--kubeconfig={self.kubeconfig}", "--leader-elect=false", "--secure-port=0"]
        client += ["--kube-api-qps=2000", "--kube-api-burst=4000"]
        # With the binder's default period, a claim that loses a race waits 15 s.
        binder = [f"--controllers={','.join(controllers)}", f"--pvclaimbinder-sync-period={resync}s"]
        self.manager = self._start("kube-controller-manager", *client, *binder, f"--flex-volume-plugin-dir={folder}/f")
        if scheduler:
            self._start("kube-scheduler", *client)

    def write_kubeconfig(self, path: Path, user: Json | None = None, namespace: str = "", server: str = "") -> Path:
        """By default for an administrator, straight to the server."""
        server = server or f"https://127.0.0.1:{self.port}"
        cluster = {"server": server, "certificate-authority": str(self.certificate)}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "lab",
            "clusters": [{"name": "lab", "cluster": cluster}],
            "users": [{"name": "lab", "user": user or {"token": self.token}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab", "namespace": namespace}}],
        }
        path.touch(0o600)
        path.write_text(json.dumps(config))
        return path

    def wait_ready(self) -> None:
        def ready() -> bool:
            for process in (self.etcd, self.apiserver):
                if not process.running:
                    raise RuntimeError(f"{process.command[0]} exited:\n{process.log()[-2000:]}")
            try:
                reply = self.api.transport.send("GET", "/readyz", {}, {}, None, 5)
                return reply.read() == b"ok" and self.api.get(NAMESPACES, "default") is not None
            except ApiError:
                return False

        until(ready, "the API server", timeout=180, pause=0.1)

    def restart_apiserver(self) -> None:
        with self._stopped():
            pass

    def backup(self) -> Path:
        """A snapshot of etcd, which can be restored any number of times."""
        self.etcd.save(snapshot := self.folder / f"backup-{secrets.token_hex(4)}.db")
        return snapshot

    def restore(self, backup: Path, bump_revision: bool = False) -> None:
        """Takes the whole cluster back to the backup, and its resource versions too.

        With `bump_revision` they go on from above the highest so far, and watches from before it expire, as
        Kubernetes's manual advises.
        """
        with self._stopped():
            self.etcd.restore(backup, bump_revision)

    @contextmanager
    def _stopped(self) -> Iterator[None]:
        """The API server's own clients restart with it, or they would keep their caches and back off for long.

        One that a test has killed stays down.
        """
        clients = [process for process in self._processes if process not in (self.etcd, self.apiserver)]
        clients = [process for process in clients if process.child.poll() != -signal.SIGKILL]
        for process in (*clients, self.apiserver):
            process.kill()
        yield
        self.apiserver.start()
        self.wait_ready()
        for process in clients:
            process.start()

    def close(self) -> None:
        for process in reversed(self._processes):
            process.kill()

    def _start(self, program: str, *arguments: str) -> Process:
        self._processes.append(Process([find(program), *arguments], self.folder / f"{program}.log"))
        return self._processes[-1]

    def _make_credentials(self) -> None:
        request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 7 -subj /CN=lab"
        extensions = ["-addext", "subjectAltName=IP:127.0.0.1", "-addext", "keyUsage=keyCertSign,digitalSignature"]
        files = ["-keyout", str(self.key), "-out", str(self.certificate)]
        subprocess.run([*request.split(), *extensions, *files], check=True, capture_output=True)
        (self.folder / "tokens.csv").touch(0o600)
        (self.folder / "tokens.csv").write_text(f"{self.token},admin,admin,system:masters\n")

    def _start_apiserver(self) -> Process:
        return self._start(
            "kube-apiserver",
            f"--etcd-servers={self.etcd.url}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            f"--secure-port={self.port}",
            f"--tls-cert-file={self.certificate}",
            f"--tls-private-key-file={self.key}",
            f"--client-ca-file={self.certificate}",
            f"--token-auth-file={self.folder}/tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-issuer=lab",
            f"--service-account-key-file={self.certificate}",
            f"--service-account-signing-key-file={self.key}",
            "--service-cluster-ip-range=10.96.0.0/24",
            "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
            "--allow-privileged",
        )
