"""The checkout's agent, run in the guest by its own command."""

import json
import shlex
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

from lab.guest.channels import TIMEOUT
from lab.guest.machine import API_ADDRESS, Machine
from lab.wait import until

STATE_DIR = "/var/lib/local-volume-provisioner"
PERIOD = 3  # The seconds after which a rescan reads each drive again.
_RESCAN_PERIOD = 15  # A rescan takes seconds under emulation, so more of them would leave the agent no other time.
_SETTINGS = "/run/agent"
_COMMAND = "env PYTHONPATH={0} python3 {0}/bin/local-volume-provisioner"
THIS_RELEASE, EARLIER_RELEASE = "/opt/agent", "/opt/agent/earlier"
_FETCH = "busybox wget -q -O - http://127.0.0.1:8080"
_FLAGS = (
    f"--config-dir={_SETTINGS}/config",
    f"--kubeconfig={_SETTINGS}/kubeconfig",
    f"--discovery-period={_RESCAN_PERIOD}s",
    f"--health-check-period={PERIOD}s",
)


class Credentials(Protocol):
    """A control plane is such, for its administrator."""

    certificate: Path  # the server's authority
    kubeconfig: Path


class GuestAgent:
    """It logs to agent.log in the machine's folder."""

    def __init__(self, machine: Machine, credentials: Credentials, node: str, *flags: str) -> None:
        self.release = THIS_RELEASE
        self._machine = machine
        self._credentials = credentials
        self._flags = (*_FLAGS, *flags)
        self._node = node
        self._configuring = threading.Lock()

    def start(self, classes: Mapping[str, object], keys: Mapping[str, str] | None = None) -> None:
        """Returns once it serves /healthz. `classes` is the storageClassMap, and `keys` are the config's others."""
        self.configure(classes, keys)
        self._machine.run(f"""
            mkdir -p {STATE_DIR}
            cd {_SETTINGS}
            printf %s {shlex.quote(self._credentials.certificate.read_text())} >server.crt
            printf %s {shlex.quote(self._kubeconfig())} >kubeconfig
            export MY_NODE_NAME={self._node} JOB_CONTAINER_IMAGE=none
            {_COMMAND.format(self.release)} {shlex.join(self._flags)} >/dev/virtio-ports/log 2>&1 &
            echo $! >pid
        """)
        until(self._is_up, "the agent to start", TIMEOUT, 0.5)

    def configure(self, classes: Mapping[str, object], keys: Mapping[str, str] | None = None) -> None:
        with self._configuring:
            files = {"storageClassMap": json.dumps(classes), **(keys or {})}
            writes = (f"printf %s {shlex.quote(text)} >.new; mv .new {key}" for key, text in files.items())
            self._machine.run(f"mkdir -p {_SETTINGS}/config; cd {_SETTINGS}/config; {'; '.join(writes)}")

    def command(self, *arguments: str) -> str:
        """Runs the program once with the agent's config and credentials, as for `--check` or a wipe Job."""
        command = _COMMAND.format(self.release)
        return self._machine.run(f"MY_NODE_NAME={self._node} {command} {shlex.join((*self._flags, *arguments))}")

    def kill(self) -> None:
        self._machine.run(f"pid=$(cat {_SETTINGS}/pid); kill -KILL $pid; while [ -d /proc/$pid ]; do sleep 0.1; done")

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the samples that have those labels."""
        families = text_string_to_metric_families(self._machine.run(f"{_FETCH}/metrics"))
        samples = [sample for family in families for sample in family.samples if sample.name == name]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def _is_up(self) -> bool:
        script = f"read -r pid <{_SETTINGS}/pid; kill -0 $pid; if {_FETCH}/healthz >/dev/null; then echo up; fi"
        return bool(self._machine.run(script))

    def _kubeconfig(self) -> str:
        config = json.loads(self._credentials.kubeconfig.read_text())
        cluster = {
            "server": f"https://{API_ADDRESS}",
            "tls-server-name": urlsplit(config["clusters"][0]["cluster"]["server"]).hostname,
            "certificate-authority": f"{_SETTINGS}/server.crt",
        }
        return json.dumps(config | {"clusters": [{"name": "lab", "cluster": cluster}]})
