"""What an administrator or a tenant does in a cluster, one call each."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import yaml

from common.contract import names
from common.contract.drive import DRIVES, LocalDrive
from common.contract.volume import PersistentVolume
from common.kube.api import Api
from common.kube.documents import Json
from common.kube.errors import Conflict, NotFound
from common.kube.resources import CLAIMS, EVENTS, NAMESPACES, NODES, STORAGE_CLASSES, VOLUMES, Resource
from lab.wait import until

SERVICE_ACCOUNTS = Resource("", "v1", "serviceaccounts", "ServiceAccount")
DEFINITIONS = Resource("apiextensions.k8s.io", "v1", "customresourcedefinitions", "CustomResourceDefinition")
DRIVES_CRD = Path(__file__).parents[2] / "deploy/helm/local-volume-provisioner/crds/localdrives.yaml"
_RBAC = "rbac.authorization.k8s.io"


def rule(group: str, resources: str, verbs: str) -> Json:
    return {"apiGroups": [group], "resources": resources.split(), "verbs": verbs.split()}


class Cluster:
    """Namespaced objects go into `namespace`, which is made if need be."""

    def __init__(self, api: Api, namespace: str = "default") -> None:
        self.api = api
        self.namespace = namespace
        if not api.get(NAMESPACES, namespace):
            api.create(NAMESPACES, {"metadata": {"name": namespace}})

    def add_node(self, name: str, labels: Mapping[str, str] | None = None, spec: Json | None = None) -> Json:
        metadata = {"name": name, "labels": {names.HOSTNAME: name, **(labels or {})}}
        return self.api.create(NODES, {"metadata": metadata, "spec": spec or {}})

    def add_class(self, name: str, policy: str = "Delete", **fields: object) -> Json:
        """Claims of it bind at once, unless `volumeBindingMode` says otherwise."""
        body = {"metadata": {"name": name}, "provisioner": "kubernetes.io/no-provisioner", "reclaimPolicy": policy}
        return self.api.create(STORAGE_CLASSES, body | fields)

    def add_claim(self, name: str, storage_class: str, mode: str = "Filesystem", volume: str = "") -> Json:
        spec = {
            "storageClassName": storage_class,
            "volumeMode": mode,
            "volumeName": volume,
            "accessModes": ["ReadWriteOnce"],
            "resources": {"requests": {"storage": "1Mi"}},
        }
        return self.api.create(CLAIMS, {"metadata": {"name": name}, "spec": spec}, self.namespace)

    def bind(self, name: str, volume: PersistentVolume) -> PersistentVolume:
        """Claims that very volume, and waits until both sides are Bound."""
        self.add_claim(name, volume.storage_class, volume.mode, volume.name)
        until(lambda: self.claim_phase(name) == "Bound", f"claim {name} to bind")
        return until(lambda: self.volume(volume.name))

    def claim_phase(self, name: str) -> str:
        claim = self.api.get(CLAIMS, name, self.namespace)
        return claim["status"]["phase"] if claim else ""

    def release(self, claim: str) -> None:
        self.delete(CLAIMS, claim, self.namespace)

    def delete(self, resource: Resource, name: str, namespace: str = "", force: bool = False) -> None:
        """With `force`, finalizers do not keep it."""
        try:
            self.api.request("delete", resource, name, namespace)
            if force:
                self.api.patch(resource, name, {"metadata": {"finalizers": None}}, namespace)
        except NotFound:
            return

    def volume(self, name: str) -> PersistentVolume | None:
        document = self.api.get(VOLUMES, name)
        return PersistentVolume.decode(document) if document else None

    def volumes(self, node: str) -> list[PersistentVolume]:
        """Those that an agent has labelled for that node."""
        query = {"labelSelector": f"{names.NODE}={names.label_value(node)}"}
        return [PersistentVolume.decode(document) for document in self.api.items(VOLUMES, query=query)]

    def install_drives_crd(self) -> None:
        def is_served() -> bool:
            with suppress(NotFound):
                return bool(next(self.api.pages(DRIVES)))
            return False

        with suppress(Conflict):
            self.api.create(DEFINITIONS, yaml.safe_load(DRIVES_CRD.read_text()))
        until(is_served, "the server to serve LocalDrives")

    def remove_drives_crd(self) -> None:
        self.delete(DEFINITIONS, str(DRIVES))
        until(lambda: not self.api.get(DEFINITIONS, str(DRIVES)), "the CRD to go")

    def drives(self, node: str) -> list[LocalDrive]:
        query = {"labelSelector": f"{names.NODE}={names.label_value(node)}"}
        return [LocalDrive.decode(document) for document in self.api.items(DRIVES, query=query)]

    def events(self, uid: str, reason: str = "") -> list[Json]:
        fields = f"involvedObject.uid={uid}" + (f",reason={reason}" if reason else "")
        return list(self.api.items(EVENTS, query={"fieldSelector": fields}))

    def account(self, name: str, cluster_rules: Sequence[Json] = (), namespace_rules: Sequence[Json] = ()) -> str:
        """The token of a new service account that may do only that."""
        self.api.create(SERVICE_ACCOUNTS, {"metadata": {"name": name}}, self.namespace)
        self.grant(name, cluster_rules, namespace_rules)
        body: Json = {"spec": {"expirationSeconds": 30 * 24 * 3600}}  # The default hour would end a long soak.
        reply = self.api.request("create", SERVICE_ACCOUNTS, name, self.namespace, subresource="token", body=body)
        return str(reply["status"]["token"])

    def grant(self, account: str, cluster_rules: Sequence[Json] = (), namespace_rules: Sequence[Json] = ()) -> None:
        for kind, rules, namespace in (("ClusterRole", cluster_rules, ""), ("Role", namespace_rules, self.namespace)):
            if rules:
                metadata = {"generateName": f"{account}-"}
                roles = Resource(_RBAC, "v1", f"{kind.lower()}s", kind)
                role = self.api.create(roles, {"metadata": metadata, "rules": list(rules)}, namespace)
                binding = {
                    "metadata": metadata,
                    "roleRef": {"apiGroup": _RBAC, "kind": kind, "name": role["metadata"]["name"]},
                    "subjects": [{"kind": "ServiceAccount", "name": account, "namespace": self.namespace}],
                }
                self.api.create(Resource(_RBAC, "v1", f"{kind.lower()}bindings", f"{kind}Binding"), binding, namespace)
