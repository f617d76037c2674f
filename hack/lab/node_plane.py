"""A control plane for real nodes: every controller, node credentials, and a private network that pods can reach."""

import base64
import json
import os
from contextlib import suppress
from pathlib import Path

from common.kube.api import Api
from common.kube.errors import ApiError
from common.kube.resources import NAMESPACES
from common.kube.transport import Transport
from common.runtime.clock import Clock
from lab.binaries import find
from lab.commands import run
from lab.node_boot import unshare
from lab.process import Process
from lab.wait import until

BRIDGE = "lab0"
NETWORK = "10.96.0.0/16"  # services have 10.96.0.*, and node N and its pods 10.96.N.*
GATEWAY = "10.96.0.1"  # the `kubernetes` Service's address. The API server listens right there, so no kube-proxy runs
_NEW_NETWORK = 0x40000000
_NEW_KEY = ("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-days", "7")


def _enter_private_network() -> None:
    unshare(_NEW_NETWORK)
    run("ip", "link", "set", "lo", "up")
    # A bridge with no address of its own takes the lowest of its ports', which pods then remember for too long.
    run("ip", "link", "add", BRIDGE, "address", "02:00:00:00:00:01", "up", "type", "bridge")
    run("ip", "address", "add", f"{GATEWAY}/16", "dev", BRIDGE)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]


def _inline(file: Path) -> str:
    return base64.b64encode(file.read_bytes()).decode()


class NodePlane:
    """The calling thread, and all that it starts later, moves into that network for good. Download things first."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        self.folder = folder
        self.authority, self._authority_key = folder / "ca.crt", folder / "ca.key"
        self._processes: list[Process] = []
        _enter_private_network()
        files = ("-out", self.authority, "-keyout", self._authority_key)
        run(*_NEW_KEY, "-subj", "/CN=lab", "-addext", "keyUsage=keyCertSign", *files)
        self.kubeconfig = self.write_kubeconfig(folder / "admin.conf", "/O=system:masters/CN=admin")
        self.api = Api(Transport("lab", Clock(), str(self.kubeconfig)), Clock(), timeout=60)

    def start(self) -> None:
        certificate, key = self._issue("/O=system:masters/CN=apiserver")
        self._start("etcd", f"--data-dir={self.folder}/etcd", "--unsafe-no-fsync")
        self._start(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            f"--advertise-address={GATEWAY}",
            "--secure-port=443",
            f"--service-cluster-ip-range={GATEWAY}/24",
            f"--client-ca-file={self.authority}",
            f"--tls-cert-file={certificate}",
            f"--tls-private-key-file={key}",
            f"--kubelet-client-certificate={certificate}",
            f"--kubelet-client-key={key}",
            "--kubelet-preferred-address-types=InternalIP",
            "--service-account-issuer=lab",
            f"--service-account-key-file={certificate}",
            f"--service-account-signing-key-file={key}",
            "--authorization-mode=Node,RBAC",
            # The second is OpenShift's default, and asks more of whoever sets an owner reference.
            "--enable-admission-plugins=NodeRestriction,OwnerReferencesPermissionEnforcement",
            "--allow-privileged",
        )
        until(self._ready, "the API server", timeout=180, pause=0.1)
        client = (f"--kubeconfig={self.kubeconfig}", "--leader-elect=false", "--secure-port=0")
        self._start("kube-scheduler", *client)
        self._start(
            "kube-controller-manager",
            *client,
            f"--root-ca-file={self.authority}",
            f"--service-account-private-key-file={key}",
            f"--flex-volume-plugin-dir={self.folder}/plugins",
        )

    def write_kubeconfig(self, path: Path, subject: str) -> Path:
        """With the credentials inside it, so that it also works on a node."""
        certificate, key = self._issue(subject)
        entries = {
            "cluster": {"server": f"https://{GATEWAY}", "certificate-authority-data": _inline(self.authority)},
            "user": {"client-certificate-data": _inline(certificate), "client-key-data": _inline(key)},
            "context": {"cluster": "lab", "user": "lab"},
        }
        lists = {f"{kind}s": [{"name": "lab", kind: entry}] for kind, entry in entries.items()}
        path.touch(0o600)
        path.write_text(json.dumps({"apiVersion": "v1", "kind": "Config", "current-context": "lab", **lists}))
        return path

    def close(self) -> None:
        while self._processes:
            self._processes.pop().kill()

    def _issue(self, subject: str) -> tuple[Path, Path]:
        name = subject.rpartition("=")[2]
        certificate, key = self.folder / f"{name}.crt", self.folder / f"{name}.key"
        signer = ("-CA", self.authority, "-CAkey", self._authority_key)
        extensions = ("-addext", "basicConstraints=CA:FALSE", "-addext", f"subjectAltName=IP:{GATEWAY}")
        run(*_NEW_KEY, *signer, *extensions, "-subj", subject, "-out", certificate, "-keyout", key)
        return certificate, key

    def _start(self, program: str, *arguments: str) -> None:
        self._processes.append(Process([find(program), *arguments], self.folder / f"{program}.log"))

    def _ready(self) -> bool:
        if stopped := [process for process in self._processes if not process.running]:
            raise RuntimeError(f"{stopped[0].command[0]} exited:\n{stopped[0].log()[-2000:]}")
        with suppress(ApiError):
            return self.api.get(NAMESPACES, "default") is not None
        return False
