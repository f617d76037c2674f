"""A pod as a frozen record, with only the fields that the plugin and the cleanup controller read."""

from collections.abc import Mapping
from dataclasses import field
from typing import Self

from common.kube.documents import Json
from common.runtime.frozen import frozen


@frozen(kw_only=True)
class Pod:
    name: str
    spec: Json
    uid: str = ""
    namespace: str = ""
    ready: bool = False
    deleting: bool = False
    finished: bool = False
    revision: str = ""
    controller: str = ""  # This is its kind and name, as in "StatefulSet db".
    stateful_set: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    problem: str = ""  # Its status gives this reason why it does not run.

    @classmethod
    def decode(cls, document: Json) -> Self:
        meta, status = document["metadata"], document.get("status", {})
        conditions = {condition["type"]: condition for condition in status.get("conditions", ())}
        containers = [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]
        problems = [conditions.get("PodScheduled", {}).get("message")]
        problems += [container.get("state", {}).get("waiting", {}).get("reason") for container in containers]
        deleting = "deletionTimestamp" in meta
        owners = meta.get("ownerReferences", ())
        return cls(
            name=meta["name"],
            spec=document["spec"],
            uid=meta["uid"],
            namespace=meta.get("namespace", ""),
            ready=conditions.get("Ready", {}).get("status") == "True" and not deleting,
            deleting=deleting,
            finished=status.get("phase") in ("Succeeded", "Failed"),
            controller=next((f"{o['kind']} {o['name']}" for o in owners if o.get("controller")), ""),
            revision=meta.get("labels", {}).get("controller-revision-hash", ""),
            stateful_set=next((o["name"] for o in owners if o["kind"] == "StatefulSet"), ""),
            labels=meta.get("labels", {}),
            problem=next(filter(None, problems), ""),
        )

    @property
    def node(self) -> str:
        return str(self.spec.get("nodeName", ""))

    @property
    def claims(self) -> list[str]:
        """Each once, although several of its volumes may name the same claim."""
        return list(dict.fromkeys([*claimed_volumes(self.spec).values(), *self.ephemeral]))

    @property
    def ephemeral(self) -> list[str]:
        """The names of the claims that Kubernetes makes for its ephemeral volumes."""
        return [f"{self.name}-{v['name']}" for v in self.spec.get("volumes", ()) if "ephemeral" in v]


def claimed_volumes(pod_spec: Json) -> dict[str, str]:
    """The claim that each volume names."""
    volumes = pod_spec.get("volumes", ())
    return {v["name"]: v["persistentVolumeClaim"]["claimName"] for v in volumes if "persistentVolumeClaim" in v}
