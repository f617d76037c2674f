"""A running StatefulSet to change."""

import copy
import json

from common.contract.pod import Pod
from common.kube.resources import CLAIMS, CONFIG_MAPS, PODS, STATEFUL_SETS
from lab.wait import until
from tests.plugin.interruption import Witness
from tests.plugin.sandbox import claim_spec

DELETE_CLAIMS = {"persistentVolumeClaimRetentionPolicy": {"whenDeleted": "Delete", "whenScaled": "Delete"}}


class Web:
    """The set `web`, with each replica on a node of its own that has `spare` more volumes."""

    def __init__(self, sandbox, replicas=2, spare=1, metadata=None, volumes=("data",), **spec):
        self.sandbox, self.api, self.namespace = sandbox, sandbox.api, sandbox.name
        self.spec = {"replicas": replicas} | spec
        self.nodes = [sandbox.node(str(index)) for index in range(replicas)]
        start = spec.get("ordinals", {}).get("start", 0)
        for ordinal, node in enumerate(self.nodes, start):
            for volume in volumes:
                sandbox.volume(node, claimRef={"namespace": sandbox.name, "name": f"{volume}-web-{ordinal}"})
            for _ in range(spare):
                sandbox.volume(node)
        first = self.manifest(*volumes)
        first["metadata"] |= metadata or {}
        for name in (f"{volume}-web-{ordinal}" for volume in volumes for ordinal in range(start, start + replicas)):
            sandbox.claim(name)  # bound beforehand, so that no pod sits out the scheduler's back-off
        until(lambda: all(claim["status"]["phase"] == "Bound" for claim in self.claims.values()), "the claims to bind")
        self.api.create(STATEFUL_SETS, first, self.namespace, {"fieldManager": "installer"})
        sandbox.start_pods()
        self.wait_ready(replicas)
        self.uid = self.live["metadata"]["uid"]

    def manifest(self, *volumes, image="app", size="1Gi", **spec):
        container = {"name": "c", "image": image, "volumeMounts": [{"name": v, "mountPath": f"/{v}"} for v in volumes]}
        pod = {"containers": [container], "nodeSelector": {"site": self.namespace}}
        claims = [{"metadata": {"name": name}, "spec": claim_spec(self.namespace, size)} for name in volumes]
        spec = {
            "serviceName": "web",
            "selector": {"matchLabels": {"app": "web"}},
            "template": {"metadata": {"labels": {"app": "web"}}, "spec": pod},
            "volumeClaimTemplates": claims,
        } | copy.deepcopy(self.spec | spec)
        spec = {key: value for key, value in spec.items() if value is not None}
        return {"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": "web"}, "spec": spec}

    def write(self, manifest):
        (path := self.sandbox.folder / "web.json").write_text(json.dumps(manifest))
        return path

    def apply(self, manifest, *flags, **how):
        agreed = [] if "keyboard" in how else ["--yes"]
        return self.sandbox.run(
            "statefulset", "apply", "-f", self.write(manifest), "--timeout=90s", *agreed, *flags, **how
        )

    def refuses(self, manifest, *flags, **how):
        """The error, after a check that nothing was touched."""
        generation, pods = self.live["metadata"]["generation"], self.pod_uids
        error = self.apply(manifest, *flags, **how).error
        meta = self.live["metadata"]
        assert (meta["uid"], meta["generation"], self.pod_uids, self.saved) == (self.uid, generation, pods, None)
        return error

    def wait_ready(self, count):
        def ready():
            live = self.live
            status = live.get("status", {})
            seen = status.get("observedGeneration") == live["metadata"]["generation"]
            return seen and status.get("readyReplicas", 0) == count == len(self.pods)

        until(ready, f"{count} Ready replicas", timeout=120)

    def witness(self):
        return Witness(self.api, self.namespace)

    @property
    def live(self):
        return self.api.get(STATEFUL_SETS, "web", self.namespace)

    @property
    def saved(self):
        return self.api.get(CONFIG_MAPS, "localpv-change-web", self.namespace)

    @property
    def pods(self):
        return {pod.name: pod for pod in map(Pod.decode, self.api.items(PODS, self.namespace))}

    @property
    def pod_uids(self):
        return {name: pod.uid for name, pod in self.pods.items()}

    @property
    def claims(self):
        return {claim["metadata"]["name"]: claim for claim in self.api.items(CLAIMS, self.namespace)}

    def owners(self, claim):
        return [owner["uid"] for owner in self.claims[claim]["metadata"].get("ownerReferences", ())]
