"""A real image registry on loopback, with TLS."""

import json
import ssl
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path

from common.kube.documents import Json
from lab.commands import run
from lab.debian import find_unpacked
from lab.process import Process, free_port
from lab.wait import until

_MANIFESTS = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json"


class Registry:
    """Clients trust it when they have `env`. `settings` are more sections of its configuration."""

    def __init__(self, folder: Path, settings: Json | None = None) -> None:
        folder.mkdir(parents=True)
        self.address = f"127.0.0.1:{free_port()}"
        self.repositories = folder / "docker/registry/v2/repositories"
        certificate, key = folder / "tls.crt", folder / "tls.key"
        self.env = {"SSL_CERT_FILE": str(certificate)}
        request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=registry"
        run("openssl", *request.split(), "-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key)
        config = {
            "version": "0.1",
            "storage": {"filesystem": {"rootdirectory": str(folder)}},
            "http": {"addr": self.address, "tls": {"certificate": str(certificate), "key": str(key)}},
        }
        (folder / "config.json").write_text(json.dumps(config | (settings or {})))
        tls = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=certificate))
        self._client = urllib.request.build_opener(urllib.request.ProxyHandler({}), tls)
        program = find_unpacked("docker-registry", "docker-registry")
        self.process = Process([program, "serve", folder / "config.json"], folder / "registry.log")
        until(self._listens, "the registry")

    def get(self, path: str) -> Json:
        """What is under /v2/, or nothing for a 404."""
        request = urllib.request.Request(f"https://{self.address}/v2/{path}", headers={"Accept": _MANIFESTS})
        try:
            with self._client.open(request, timeout=30) as reply:
                return dict(json.load(reply))
        except urllib.error.HTTPError as error:
            if error.code != 404:
                raise
            return {}

    def close(self) -> None:
        self.process.kill()

    def _listens(self) -> bool:
        if not self.process.running:
            raise RuntimeError(f"the registry exited:\n{self.process.log()[-2000:]}")
        with suppress(OSError), self._client.open(f"https://{self.address}/", timeout=5):
            return True
        return False
