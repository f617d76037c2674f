"""A StatefulSet of one replica that commits rows to SQLite, and notes each commit on its node, outside the volume."""

from common.contract.pod import Pod
from common.kube.resources import CLAIMS, PODS
from lab.wait import until
from tests.e2e.installation import PATIENCE

_WRITER = """
import os, signal, sqlite3, sys, time, uuid
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
journal = open("/journal/log", "a", buffering=1)
print("reopened" if os.path.exists("/volume/db") else "created", file=journal)
db = sqlite3.connect("/volume/db", isolation_level=None)
db.executescript("pragma journal_mode=wal; create table if not exists rows (id text)")
while True:
    db.execute("insert into rows values (?)", [row := uuid.uuid4().hex])
    print(row, file=journal)
    time.sleep(0.05)
"""
_READER = """
import sqlite3
db = sqlite3.connect("/volume/db")
print(*db.execute("pragma integrity_check").fetchone(), *(row for (row,) in db.execute("select id from rows")))
"""


class Database:
    claim = "data-db-0"

    def __init__(self, chart, tenants):
        self._chart, self._api = chart, chart.lab.api
        self._journal = f"{chart.folder}-journal"
        labels, pod = {"app": "db"}, tenants.pod_spec("")
        pod["containers"][0]["command"] = ["python3", "-c", _WRITER]
        pod["containers"][0]["volumeMounts"].append({"name": "journal", "mountPath": "/journal"})
        pod["volumes"] = [{"name": "journal", "hostPath": {"path": self._journal, "type": "DirectoryOrCreate"}}]
        spec = {
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": pod},
            "volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": tenants.claim_spec()}],
        }
        tenants.apply({"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": "db"}, "spec": spec})

    def check(self, node, volume):
        """Waits until it writes on that volume. It must have every row, and must never have started on an empty one."""

        def arrived():
            claim, pod = (self._api.get(*each, self._chart.name) for each in ((CLAIMS, self.claim), (PODS, "db-0")))
            bound = claim and claim["spec"].get("volumeName") == volume.name
            return bound and pod and Pod.decode(pod).ready and pod["spec"]["nodeName"] == node.name

        until(arrived, f"the database to run on {volume.name}", PATIENCE, pause=0.2)
        earlier = len(self._noted())
        until(lambda: len(self._noted()) > earlier + 1, "a new row", PATIENCE, pause=0.1)
        noted = self._noted()
        integrity, *rows = self._chart.kubectl("exec", "db-0", "--", "python3", "-c", _READER).split()
        assert (integrity, noted.count("created")) == ("ok", 1)
        assert set(noted) - set(rows) <= {"created", "reopened"}

    def _noted(self):
        script = f"cat {self._journal}/log 2>/dev/null || true"
        return [line for node in self._chart.lab.nodes for line in node.run("sh", "-c", script).split()]
