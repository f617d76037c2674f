"""Runs a kubeconfig's `exec` credential plugin as kubectl does.

The `kubernetes` package's runner swallows what the plugin tells the user, lets it read input that is meant for us, and
goes on anonymously when it fails.
"""

import base64
import json
import os
import subprocess
import sys
from datetime import datetime
from pathlib import Path

from common.kube.documents import Json

_EXTENSION = "client.authentication.k8s.io/exec"
_CLUSTER_KEYS = ("server", "tls-server-name", "insecure-skip-tls-verify", "certificate-authority-data", "proxy-url")


def run(plugin: Json, cluster: Json) -> tuple[Json, datetime | None]:
    """Returns the credentials as the keys of a kubeconfig's user, and when they expire. A failure raises ValueError."""
    name = f"its credential plugin {json.dumps(plugin['command'])}"
    interactive = plugin.get("interactiveMode") != "Never" and bool(sys.stdin) and sys.stdin.isatty()
    if plugin.get("interactiveMode") == "Always" and not interactive:
        raise ValueError(f"{name} needs a terminal")
    spec: Json = {"interactive": interactive}
    if plugin.get("provideClusterInfo"):
        spec["cluster"] = _cluster_info(cluster)
    env = os.environ | {entry["name"]: entry["value"] for entry in plugin.get("env") or ()}
    env["KUBERNETES_EXEC_INFO"] = json.dumps(
        {"apiVersion": plugin["apiVersion"], "kind": "ExecCredential", "spec": spec}
    )
    command = [plugin["command"], *(plugin.get("args") or ())]
    try:
        done = subprocess.run(
            command, env=env, stdin=None if interactive else subprocess.DEVNULL, stdout=subprocess.PIPE
        )
    except OSError as error:
        raise ValueError(f"{name} failed: {error.strerror}. {plugin.get('installHint') or ''}".strip(". ")) from None
    if done.returncode:
        raise ValueError(f"{name} failed with the exit status {done.returncode}")
    try:
        return _credentials(json.loads(done.stdout)["status"])
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ValueError(f"{name} failed to print an ExecCredential with a token or a certificate") from None


def _credentials(status: Json) -> tuple[Json, datetime | None]:
    user = {"token": status["token"]} if status.get("token") else {}
    if status.get("clientCertificateData") or not user:
        for key, field in ("client-certificate-data", "clientCertificateData"), ("client-key-data", "clientKeyData"):
            user[key] = base64.b64encode(status[field].encode()).decode()
    expiry = status.get("expirationTimestamp")
    return user, datetime.fromisoformat(expiry).astimezone() if expiry else None


def _cluster_info(cluster: Json) -> Json:
    info = {key: cluster[key] for key in _CLUSTER_KEYS if key in cluster}
    if file := cluster.get("certificate-authority"):
        info.setdefault("certificate-authority-data", base64.b64encode(Path(file).read_bytes()).decode())
    extensions = {entry["name"]: entry["extension"] for entry in cluster.get("extensions", ())}
    return info | ({"config": extensions[_EXTENSION]} if _EXTENSION in extensions else {})
