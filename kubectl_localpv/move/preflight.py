"""Asks the server, before anything is changed, whether a move would be allowed, and with which pods."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from common.kube.api import DRY_RUN, Api
from common.kube.documents import Json
from common.kube.errors import ApiError, Conflict, Forbidden, Unavailable
from common.kube.resources import CLAIMS, CONFIG_MAPS, PODS, SECRETS, Resource
from common.runtime.errors import UsageError
from common.runtime.units import parse_bytes
from kubectl_localpv.apply import evict
from kubectl_localpv.classify import fit
from kubectl_localpv.move import manifests
from kubectl_localpv.move.plan import Case
from kubectl_localpv.move.record import Move
from kubectl_localpv.observe.permissions import Need, denied
from kubectl_localpv.rebind import needs_to_replace, placeholder
from kubectl_localpv.session import Session
from kubectl_localpv.text import listing, size

_BUDGETS = Resource("policy", "v1", "poddisruptionbudgets", "PodDisruptionBudget")
_QUOTAS = Resource("", "v1", "resourcequotas", "ResourceQuota")
_REQUESTS = {"cpu": "10m", "memory": "32Mi"}
_LIMITS = {"cpu": "1", "memory": "1Gi"}  # These are set only where a quota insists on limits.


def check_permissions(api: Api, case: Case) -> None:
    namespace = case.claim.namespace
    needs = [Need("create update delete", CONFIG_MAPS, namespace), Need("get create delete", SECRETS, namespace)]
    needs += [Need("get create delete", PODS, namespace), *needs_to_replace(namespace, case.replica)]
    if missing := list(denied(api, dict.fromkeys(needs))):
        raise UsageError("; ".join(missing))


def check_budgets(session: Session, case: Case) -> None:
    api, namespace = session.api, case.claim.namespace
    see = f"see {session.kubectl('get', 'pdb', '-n', namespace)}"
    for pod in case.pods:
        if not evict(api, namespace, pod, dry_run=True):
            raise UsageError(f"a disruption budget does not let {pod.name} go; {see}")
    ready = {pod.uid for pod in case.pods if pod.ready}
    # Pods that share the claim have to stop together, which the trial of one eviction does not show.
    for budget in api.items(_BUDGETS, namespace) if len(ready) > 1 else ():
        labels = (each["metadata"].get("labels", {}) for each in case.pod_documents if each["metadata"]["uid"] in ready)
        covered = sum("selector" in budget["spec"] and fit.selects(budget["spec"]["selector"], each) for each in labels)
        if covered > budget.get("status", {}).get("disruptionsAllowed", 0):
            raise UsageError(f"a disruption budget does not let the claim's {covered} pods stop together; {see}")


def check_quotas(session: Session, case: Case, move: Move) -> None:
    """The two temporary claims and the workload's own exist together, which a trial of each alone does not show."""
    namespace, more = case.claim.namespace, Counter[str]()
    for end in move.source, move.destination:
        more.update(_quota_use(end.storage_class, end.size))
    more += _quota_use(move.destination.storage_class, move.request) - _quota_use(
        case.claim.storage_class, case.claim.size
    )
    with suppress(Forbidden):
        for quota in session.api.items(_QUOTAS, namespace):
            status, name = quota.get("status", {}), quota["metadata"]["name"]
            for key in sorted(more.keys() & status.get("hard", {})):
                left = parse_bytes(status["hard"][key]) - parse_bytes(status.get("used", {}).get(key, "0"))
                if more[key] > left:
                    amount = size(more[key] - left) if key.endswith("storage") else more[key] - left
                    raise UsageError(
                        f"the move needs two temporary claims, for which the ResourceQuota {name} is too small; "
                        f"raise its {key} by {amount} until the move is done"
                    )


def _quota_use(storage_class: str, request: int) -> Counter[str]:
    use = {"persistentvolumeclaims": 1, "requests.storage": request}
    of_class = {f"{storage_class}.storageclass.storage.k8s.io/{key}": value for key, value in use.items()}
    return Counter(use | of_class | {"count/persistentvolumeclaims": 1})


def agent_image(api: Api, nodes: Sequence[str]) -> str:
    """The agent's image has the programs that the copy needs, and is on both nodes already."""
    for node in nodes:
        query = {"labelSelector": "app.kubernetes.io/component=agent", "fieldSelector": f"spec.nodeName={node}"}
        with suppress(Forbidden):
            for pod in api.items(PODS, query=query):
                # Any tenant can put that label on a pod. One who may use a hostPath can read every volume anyway.
                trusted = any("hostPath" in volume for volume in pod["spec"].get("volumes", ()))
                for container in pod["spec"]["containers"] if trusted else ():
                    if container["name"] == "provisioner":
                        return str(container["image"])
    raise UsageError(f"no agent's pod was found on {listing(sorted(set(nodes)))}; name the agent's image with --image")


def admitted(api: Api, case: Case, draft: Move, run_as: int | None) -> Move:
    """The move with the first kind of pod that the namespace admits. Dry runs try everything that it will create."""
    namespace = case.claim.namespace
    for manifest in manifests.source_claim(draft), manifests.destination_claim(draft):
        api.create(CLAIMS, manifest, namespace, DRY_RUN)
    api.create(SECRETS, manifests.secret(draft), namespace, DRY_RUN)
    replacements = [(CLAIMS, manifests.claim_on_destination(draft))]
    replacements += [(PODS, placeholder(case.replica.pod, case.replica))] if case.replica else []
    for resource, manifest in replacements:
        with suppress(Conflict):
            api.create(resource, manifest, namespace, DRY_RUN)

    refusal = ""
    spec = next(iter(case.pod_specs), case.replica.pod_spec if case.replica else {})
    inherited = {key: spec.get(key, []) for key in ("tolerations", "imagePullSecrets")}
    for identity in _identities(spec, case.claim.name, run_as):
        for resources in {"requests": _REQUESTS}, {"requests": _REQUESTS, "limits": _LIMITS}:
            trial = replace(draft, pod=inherited | identity | {"resources": resources})
            try:
                for pod in manifests.receiver(trial, True), manifests.sender(trial, True, "address", 0):
                    api.create(PODS, pod, namespace, DRY_RUN)
            except Unavailable:
                raise
            except ApiError as error:
                refusal = str(error)
            else:
                return trial
    raise UsageError(f"the namespace forbids the pods that copy: {refusal}; to have them run as a user, pass --run-as")


def _identities(spec: Json, claim: str, run_as: int | None) -> Iterator[Json]:
    """Who the pods may run as: root, which can reproduce any file, and then the workload's own user."""
    names = {v["name"] for v in spec.get("volumes", ()) if v.get("persistentVolumeClaim", {}).get("claimName") == claim}
    containers = spec.get("containers", [{}])
    users = (c for c in containers if any(mount["name"] in names for mount in c.get("volumeMounts", ())))
    own = spec.get("securityContext", {}) | next(users, containers[0]).get("securityContext", {})
    # With another SELinux label, the runtime would relabel the source under the running workload.
    label = {key: own[key] for key in ("seLinuxOptions",) if key in own}
    if not run_as:
        root = {"securityContext": label | {"runAsUser": 0, "runAsGroup": 0}}
        if _may_set_trusted_attributes(spec):
            yield root | {"capabilities": [manifests.TRUSTED_ATTRIBUTES]}
        yield root
    if user := run_as or own.get("runAsUser"):
        groups = {key: own[key] for key in ("runAsGroup", "fsGroup", "supplementalGroups") if key in own}
        yield {"securityContext": label | groups | {"runAsUser": user, "runAsNonRoot": True}}


def _may_set_trusted_attributes(spec: Json) -> bool:
    """As a container runtime or a storage server does. With no pod to judge by, the last one may have."""
    containers = (*spec.get("containers", ()), *spec.get("initContainers", ()))
    contexts = [each.get("securityContext", {}) for each in containers]
    added = {
        name.upper().removeprefix("CAP_") for each in contexts for name in each.get("capabilities", {}).get("add", ())
    }
    is_privileged = any(each.get("privileged") for each in contexts)
    return not spec or is_privileged or not added.isdisjoint(("ALL", manifests.TRUSTED_ATTRIBUTES))
