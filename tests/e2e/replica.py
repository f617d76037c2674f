"""A StatefulSet of one replica, which has written to its volume."""

from common.kube.resources import CLAIMS, PODS
from lab.wait import until
from tests.e2e.installation import PATIENCE

SECRET = "a-tenants-secret"


class Replica:
    claim = "data-db-0"

    def __init__(self, chart, tenants):
        self._chart, self._api = chart, chart.lab.api
        labels = {"app": "db"}
        pod = tenants.pod_spec("trap exit TERM; sleep infinity & wait")
        spec = {
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": pod},
            "volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": tenants.claim_spec()}],
        }
        tenants.apply({"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": "db"}, "spec": spec})
        until(self._node, "the replica to start", PATIENCE, pause=0.2)
        self._shell(f"echo {SECRET} >/volume/secret; sync /volume/secret")

    def volume(self):
        claim = self._api.get(CLAIMS, self.claim, self._chart.name)
        return claim and claim["spec"].get("volumeName")

    def runs_on(self, node, volume, patience=PATIENCE):
        """Waits for that, and gives what the replica finds of what it first wrote."""

        def arrived():
            return self.volume() == volume.name and self._node() == node.name

        until(arrived, f"the replica to run on {volume.name}", patience, pause=0.2)
        return self._shell("cat /volume/secret 2>/dev/null || true").strip()

    def _node(self):
        pod = self._api.get(PODS, "db-0", self._chart.name)
        running = pod and pod["status"]["phase"] == "Running" and "deletionTimestamp" not in pod["metadata"]
        return running and pod["spec"]["nodeName"]

    def _shell(self, script):
        return self._chart.kubectl("exec", "db-0", "--", "sh", "-ec", script)
