"""One etcd member on loopback, with snapshots."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import urllib3

from common.kube.documents import Json
from lab.binaries import find
from lab.commands import run
from lab.process import Process, free_port
from lab.wait import until

_WRITERS = 16


class Etcd(Process):
    def __init__(self, folder: Path) -> None:
        self.url = f"http://127.0.0.1:{free_port()}"
        self._data = folder / "etcd"
        self._tools = Path(find("etcd")).parent
        self._http = urllib3.PoolManager(maxsize=_WRITERS, retries=False, timeout=60)
        peer = f"http://127.0.0.1:{free_port()}"
        self._member = [
            f"--data-dir={self._data}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
        ]
        command = [
            find("etcd"),
            *self._member,
            f"--listen-client-urls={self.url}",
            f"--advertise-client-urls={self.url}",
            f"--listen-peer-urls={peer}",
            "--heartbeat-interval=50",
            "--election-timeout=250",
            f"--quota-backend-bytes={8 << 30}",  # the largest benchmark outgrows the default
        ]
        super().__init__(command, folder / "etcd.log")

    def save(self, snapshot: Path) -> None:
        run(self._tools / "etcdctl", f"--endpoints={self.url}", "snapshot", "save", snapshot)

    def restore(self, snapshot: Path, bump_revision: bool) -> None:
        """Stop the clients first."""
        reached = self._revision()
        self.kill()
        shutil.rmtree(self._data)
        # Restoring moved from etcdctl to etcdutl in etcd 3.5.
        tool = shutil.which("etcdutl", path=self._tools) or self._tools / "etcdctl"
        run(tool, "snapshot", "restore", snapshot, *self._member)
        self.start()
        restored = until(self._revision, "etcd")
        if bump_revision:
            # etcd 3.4 has neither --bump-revision nor --mark-compacted. Writes and a compaction have their effect.
            with ThreadPoolExecutor(_WRITERS) as pool:
                list(pool.map(lambda _: self._call("put", key="bump"), range(restored, reached + 1)))
            self._call("compaction", revision=self._revision())

    def _revision(self) -> int:
        """Zero while etcd does not answer."""
        try:
            return int(self._call("range", key="bump")["header"]["revision"])
        except (urllib3.exceptions.HTTPError, ConnectionError):
            return 0

    def _call(self, method: str, **body: object) -> Json:
        """Keys are in base64, of which "bump" is a valid piece."""
        reply = self._http.request("POST", f"{self.url}/v3/kv/{method}", json=body)
        if reply.status != 200:
            raise ConnectionError(f"etcd refused a {method}: {reply.data!r}")
        answer: Json = json.loads(reply.data)
        return answer
