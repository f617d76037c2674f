"""`report`: what a bug report needs, in one JSON file.

Only the fields that are named here go into it, so that a credential in someone's annotation or variable never does.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path

import yaml

from common.contract import names
from common.contract.drive import LocalDrive
from common.contract.objects import StorageClass
from common.contract.ownership import PROVISIONER
from common.contract.volume import PersistentVolume
from common.kube.api import Api
from common.kube.documents import Json
from common.kube.errors import ApiError
from common.kube.resources import CONFIG_MAPS, EVENTS, NODES, PODS
from common.runtime import flags
from common.runtime.errors import UsageError
from kubectl_localpv.commands.status import summarize
from kubectl_localpv.model import own_names
from kubectl_localpv.model.installation import Installation, Workload
from kubectl_localpv.observe.installation import read_installation
from kubectl_localpv.session import Session

MOST_PODS, LOG_LINES, MOST_EVENTS = 10, 2000, 2000
LEFT_OUT = "<left out>"
CONFIG_KEYS = """storageClassMap nodeLabelsForPV labelsForPV setPVOwnerRef useNodeNameOnly useJobForCleaning
    jobTolerations removeNodeNotReadyTaint provisionerNotReadyNodeTaintKey minResyncPeriod useAlphaAPI"""
PLAIN_SETTINGS = """hostDir mountDir namePattern labels deviceSelector volumeMode accessMode fsType selector wipeAfter
    wipeTimeout wipeRate unknownData verifyDiskIdentity minVolumes topFolder prepare"""
# These quote an operator's edit or a claim's manifest.
_PRIVATE_ANNOTATIONS = (names.LAST_CLAIM, own_names.RESTORE)
# A failed wipe can name a tenant's file, or quote a cleaner that printed one.
_TENANTS_WORDS = re.compile(
    r'(?<= at ").*?(?="; check the disk|$)'
    r'|(?<=").*(?=" is another mount inside the volume)'
    r"|(?<=(?:exited with| got signal) )\d+: (?:.*(?=; see the log, and fix the cleaner))",
    re.DOTALL,
)


def write_report(session: Session, filename: str, nodes: Sequence[str]) -> None:
    """With `nodes`, it has those nodes' logs. Otherwise it takes the logs of nodes that have a problem first."""
    api = session.api
    seen = read_installation(api)
    status, found = summarize(seen, session.kubectl)
    troubled = [problem.subject.removeprefix("node/") for problem in found if problem.subject.startswith("node/")]
    named = (seen.storage.volumes.get(problem.subject.removeprefix("pv/")) for problem in found)
    troubled += [seen.storage.nodes.node_of(volume) for volume in named if volume]
    workloads = [*(seen.daemon_sets or ()), *(seen.deployments or ())]

    def if_possible(read: Callable[[], object]) -> object:
        try:
            return read()
        except ApiError as error:
            session.terminal.warn(f"Warning: a part of the report is missing: {error}")
            return f"not read: {error}"

    report = {
        "time": api.clock.timestamp(),
        "plugin": flags.version(),
        "kubernetes": if_possible(lambda: api.discover("/version").get("gitVersion")),
        "status": status,
        "workloads": [_workload(each) | {"config": if_possible(partial(_config, api, each))} for each in workloads],
        "storageClasses": [
            _storage_class(each) for name, each in seen.storage.classes.items() if name in seen.local_classes
        ],
        "volumes": [_volume(each, seen) for each in seen.storage.volumes.values() if each.path],
        "drives": list(map(_drive, seen.drives)),
        "events": if_possible(lambda: _events(api)),
        "pods": if_possible(lambda: list(_pods(api, nodes, troubled))),
    }
    text = json.dumps(_without_tenants_words(report), indent=1) + "\n"
    if filename == "-":
        session.terminal.output.write(text)
        return
    path = Path(filename or f"localpv-report-{api.clock.now():%Y%m%dT%H%M%SZ}.json")
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}; name another file with -f") from None
    session.terminal.say(f"Wrote {path}. It has the names of nodes, namespaces and claims, and the drives' serials.")


def _workload(workload: Workload) -> Json:
    pod = workload.document["spec"]["template"]["spec"]
    own = (each for each in pod["containers"] if each["name"] in ("provisioner", "cleanup"))
    return {
        "name": str(workload),
        "containers": [
            {key: each.get(key) for key in ("image", "args", "securityContext", "resources")} for each in own
        ],
        "hostPaths": [each["hostPath"]["path"] for each in pod.get("volumes", ()) if "hostPath" in each],
    }


def _config(api: Api, workload: Workload) -> Json | None:
    volumes = workload.document["spec"]["template"]["spec"].get("volumes", ())
    mounted = next((each["configMap"] for each in volumes if each["name"] == "provisioner-config"), None)
    if not (found := mounted and api.get(CONFIG_MAPS, mounted["name"], workload.namespace)):
        return None
    config: Json = dict.fromkeys(found.get("data", ()), LEFT_OUT)
    for key in filter(partial(_is_one_of, CONFIG_KEYS), config):
        with suppress(yaml.YAMLError, RecursionError):
            config[key] = yaml.load(found["data"][key], yaml.BaseLoader)
        if key.lower() == "storageclassmap":
            classes = config[key]
            config[key] = (
                {name: _settings(each) for name, each in classes.items()} if type(classes) is dict else LEFT_OUT
            )
    return config


def _is_one_of(known: str, key: str) -> bool:
    return key.lower() in known.lower().split()


def _settings(settings: object) -> object:
    """A cleaner of the operator's own may be given a drive's password, also under a misspelt key."""
    if isinstance(settings, list):
        return list(map(_settings, settings))
    if not isinstance(settings, dict):
        return LEFT_OUT
    found: Json = {}
    for key, value in settings.items():
        is_built_in = re.fullmatch(r"/scripts/\w+\.sh( \d{1,2})?", " ".join(map(str, value)))
        found[key] = value if is_built_in or _is_one_of(PLAIN_SETTINGS, key) else _settings(value)
    return found


def _storage_class(storage_class: StorageClass) -> Json:
    """A mount option's value may be a password."""
    return asdict(storage_class) | {"mount_options": [each.partition("=")[0] for each in storage_class.mount_options]}


def _volume(volume: PersistentVolume, seen: Installation) -> Json:
    ours = (key for key in volume.annotations if key.startswith(names.PREFIX) and key not in _PRIVATE_ANNOTATIONS)
    return {
        "name": volume.name,
        "node": seen.storage.nodes.node_of(volume),
        "claim": volume.claim and f"{volume.claim} {volume.claim.uid}",
        **{key: getattr(volume, key) for key in ("storage_class", "path", "capacity", "mode", "policy", "phase")},
        "deleting": volume.deleting,
        "finalizers": volume.finalizers,
        "annotations": {key: volume.annotations[key] for key in ours},
    }


def _drive(drive: LocalDrive) -> Json:
    status: Json = drive.status.encode() | {"token": LEFT_OUT}
    status["erasure"] = status["erasure"] and status["erasure"] | {"token": LEFT_OUT}
    asked = {key: bool(value) for key, value in drive.spec.encode().items()}
    return {"name": drive.name, "asked": asked, "status": status}


def _events(api: Api) -> list[str]:
    sources = (PROVISIONER, "local-volume-node-cleanup")
    events = (each for source in sources for each in api.items(EVENTS, query={"fieldSelector": f"source={source}"}))
    return sorted(map(_event, events))[-MOST_EVENTS:]


def _event(event: Json) -> str:
    about = event["involvedObject"]
    return f"{event.get('lastTimestamp')} {event['reason']} {about['kind']}/{about['name']}: {event['message']}"


def _pods(api: Api, nodes: Sequence[str], troubled: Sequence[str]) -> Iterator[Json]:
    def rank(pod: Json) -> tuple[bool, bool]:
        return _container(pod) != "cleanup", pod["spec"].get("nodeName") not in troubled

    pods = (pod for pod in api.items(PODS, query={"labelSelector": own_names.PART_OF}) if _container(pod))
    chosen = (pod for pod in pods if not nodes or _container(pod) == "cleanup" or pod["spec"].get("nodeName") in nodes)
    for pod in sorted(chosen, key=rank)[: max(MOST_PODS, len(nodes) + 2)]:
        nodes_named = api.items(NODES, query={"fieldSelector": f"metadata.name={pod['spec'].get('nodeName', '')}"})
        about: Json = next((node["status"].get("nodeInfo", {}) for node in nodes_named), {})
        restarts = sum(each["restartCount"] for each in pod["status"].get("containerStatuses", ()))
        yield {
            "name": f"{pod['metadata']['namespace']}/{pod['metadata']['name']}",
            "node": pod["spec"].get("nodeName"),
            **{key: about.get(key) for key in ("kernelVersion", "osImage", "kubeletVersion", "architecture")},
            "restarts": restarts,
            "log": _log(api, pod, previous=False),
            "previousLog": _log(api, pod, previous=True) if restarts else [],
        }


def _container(pod: Json) -> str:
    return next((c["name"] for c in pod["spec"]["containers"] if c["name"] in ("provisioner", "cleanup")), "")


def _log(api: Api, pod: Json, previous: bool) -> list[object]:
    query = {"container": _container(pod), "tailLines": str(LOG_LINES), "previous": str(previous).lower()}
    try:
        text = api.log(pod["metadata"]["name"], pod["metadata"]["namespace"], query)
    except ApiError as error:
        return [f"not read: {error}"]
    return [_decoded(line) for line in text.splitlines() if '"cleaner output"' not in line]


def _decoded(line: str) -> object:
    try:
        return json.loads(line)
    except ValueError:
        return line


def _without_tenants_words(value: object) -> object:
    if isinstance(value, dict):
        return {key: _without_tenants_words(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_without_tenants_words, value))
    return _TENANTS_WORDS.sub(LEFT_OUT, value) if isinstance(value, str) else value
