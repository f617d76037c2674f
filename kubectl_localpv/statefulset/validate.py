"""Asks the server, without changing anything, whether it will accept each write that a change needs."""

from collections.abc import Iterator

from common.contract.stateful_set import ordinals
from common.kube.api import Api
from common.kube.documents import Json
from common.kube.errors import Conflict, Forbidden
from common.kube.resources import CLAIMS, CONFIG_MAPS, PODS, STATEFUL_SETS, Resource
from kubectl_localpv.observe.permissions import Need, denied
from kubectl_localpv.statefulset.manifest import templates
from kubectl_localpv.statefulset.placement import claim_manifest

WRITE = {"fieldValidation": "Strict", "fieldManager": "kubectl-localpv"}
DRY_RUN = WRITE | {"dryRun": "All"}


def as_created(api: Api, manifest: Json) -> Json:
    """The set as the server would store it, with its defaults filled in."""
    meta = manifest["metadata"]
    try:
        return api.create(STATEFUL_SETS, manifest, meta["namespace"], DRY_RUN)
    except Conflict:  # The set is valid, but the server returns it only under a name that is free.
        stand_in = {key: value for key, value in meta.items() if key != "name"} | {"generateName": "localpv-"}
        created = api.create(STATEFUL_SETS, manifest | {"metadata": stand_in}, meta["namespace"], DRY_RUN)
    return created | {"metadata": created["metadata"] | {"name": meta["name"]}}


def check_claims_and_pod(api: Api, wanted: Json, with_pod: bool) -> None:
    """The server accepts some sets whose claims or pods it then refuses, by which time a replica would be down."""
    namespace = wanted["metadata"]["namespace"]
    pod = f"{wanted['metadata']['name']}-{ordinals(wanted).start}"
    for template in templates(wanted).values():
        claim = claim_manifest(template, pod, namespace)
        _try(api, CLAIMS, claim, api.get(CLAIMS, claim["metadata"]["name"], namespace) is not None)
    if with_pod:
        template, made = wanted["spec"]["template"], templates(wanted)
        volumes = [volume for volume in template["spec"].get("volumes", ()) if volume["name"] not in made]
        volumes += [{"name": name, "persistentVolumeClaim": {"claimName": f"{name}-{pod}"}} for name in made]
        metadata = template["metadata"] | {"name": pod, "namespace": namespace}
        _try(api, PODS, {"metadata": metadata, "spec": template["spec"] | {"volumes": volumes}}, True)


def _try(api: Api, resource: Resource, body: Json, counted: bool) -> None:
    """`counted` says that a quota already counts an object of this name."""
    try:
        api.create(resource, body, body["metadata"]["namespace"], DRY_RUN)
    except Conflict:
        return
    except Forbidden as error:
        # The controller makes these objects, so the user need not be allowed to.
        if "cannot create resource" not in str(error) and not (counted and "exceeded quota" in str(error)):
            raise


def missing_permissions(api: Api, namespace: str, name: str, config_map: str, evicts: bool) -> Iterator[str]:
    """Finding one out halfway would leave the set deleted."""
    needs = [Need("update patch delete", STATEFUL_SETS, namespace, name=name), Need("create", CONFIG_MAPS, namespace)]
    needs += [Need("delete", CONFIG_MAPS, namespace, name=config_map), Need("patch", CLAIMS, namespace)]
    needs += [Need("create", PODS, namespace, "eviction")] if evicts else []
    return denied(api, needs)
