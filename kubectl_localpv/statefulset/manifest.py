"""Reading a StatefulSet's manifest, and deriving others from it. Only `read` has effects."""

import difflib
import json
import re
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

import yaml

from common.kube.documents import Json
from common.runtime.errors import UsageError
from common.runtime.flags import is_object_name

RETENTION = "persistentVolumeClaimRetentionPolicy"
KEEP_CLAIMS = {"whenDeleted": "Retain", "whenScaled": "Retain"}
LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
_MOST_FROM_ALIASES = 3 << 20  # The API server takes no request that has more bytes than this.
_COST_OF_A_VALUE = 4  # A value takes about this many bytes of JSON besides its text.
_RESTARTED = "kubectl.kubernetes.io/restartedAt"
_SET_BY_SERVER = (
    "uid resourceVersion generation creationTimestamp deletionTimestamp deletionGracePeriodSeconds managedFields"
)
OWN_FINALIZERS = ("orphan", "foregroundDeletion")  # The garbage collector sets these during a deletion.


class _Loader(yaml.SafeLoader):
    """Reads dates, a lone `=` and times such as 1:30 as text, as kubectl does."""

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self._room = _MOST_FROM_ALIASES + 2 * _COST_OF_A_VALUE * len(content)

    def construct_document(self, node: yaml.Node) -> Any:
        """A few lines of aliases can stand for gigabytes, so the size is worked out before anything is built."""
        self._room -= _expanded_size(node, {})
        if self._room < 0:
            raise yaml.MarkedYAMLError(problem="its aliases expand to more than Kubernetes could store")
        return super().construct_document(node)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        kind = node.tag.rpartition(":")[2]
        if kind in ("timestamp", "value") or (kind in ("int", "float") and ":" in node.value):
            return node.value
        return super().construct_object(node, deep)


def _expanded_size(node: yaml.Node, known: dict[yaml.Node, int]) -> int:
    if isinstance(node, yaml.ScalarNode):
        return _COST_OF_A_VALUE + len(node.value)
    if node not in known:
        children = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
        known[node] = _COST_OF_A_VALUE + sum(_expanded_size(child, known) for child in children)
    return known[node]


def read(filename: str, standard_input: TextIO) -> tuple[Json, int]:
    """The file's one StatefulSet, and how many other objects it has."""
    try:
        return parse(standard_input.buffer.read() if filename == "-" else Path(filename).read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read {filename}: {error.strerror}; give a manifest's path to -f") from None
    except ValueError as error:
        raise UsageError(f"{'standard input' if filename == '-' else filename}: {error}") from None


def parse(content: bytes) -> tuple[Json, int]:
    objects: list[Any] = []
    for document in _documents(content):
        is_list = isinstance(document, dict) and document.get("kind") == "List"
        objects += document["items"] if is_list and isinstance(document.get("items"), list) else [document]
    sets = [entry for entry in objects if _at(entry, "apiVersion") == "apps/v1" and entry.get("kind") == "StatefulSet"]
    if len(sets) != 1:
        raise ValueError(f"it has {len(sets)} StatefulSets of apps/v1; give a file with exactly one")
    manifest = sets[0]
    for path in "metadata", "spec", "spec.template", "spec.template.metadata":
        if not isinstance(_at(manifest, path), dict):
            raise ValueError(f"{path} is missing or not a mapping; give the whole manifest")
    for path in "metadata.labels", "metadata.annotations", "spec.template.metadata.annotations":
        if not isinstance(_at(manifest, path) or {}, dict):
            raise ValueError(f"{path} is not a mapping; write it as key: value lines")
    for key, name in (
        ("name", _at(manifest, "metadata.name")),
        ("namespace", _at(manifest, "metadata.namespace") or "a"),
    ):
        if not isinstance(name, str) or not is_object_name(name):
            raise ValueError(f"metadata.{key} {name!r} is not a name; use lower-case letters, digits and '-'")
    return manifest, len(objects) - 1


def _documents(content: bytes) -> list[Any]:
    try:
        try:
            documents = [json.loads(content)]  # YAML would refuse the tabs that JSON may have.
        except ValueError:
            documents = [document for document in yaml.load_all(content, _Loader) if document is not None]
        return list(json.loads(json.dumps(documents, allow_nan=False)))
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise ValueError(f"{line}{error.problem}; correct the YAML") from None
    except (yaml.YAMLError, TypeError, ValueError, RecursionError):
        raise ValueError("it is not YAML or JSON that Kubernetes could read; give a manifest") from None


def _at(document: Any, path: str) -> Any:
    for key in path.split("."):
        document = document.get(key) if isinstance(document, dict) else None
    return document


def _without_server_fields(metadata: Json) -> Json:
    return {key: value for key, value in metadata.items() if key not in _SET_BY_SERVER.split()}


def merge(base: Json, given: Json, namespace: str) -> Json:
    """The given spec, with the labels, annotations, owners and finalizers of both.

    Two things that others commonly set in the spec also stay: the replica count, and the mark of a rollout restart.
    """
    old = base["metadata"]
    metadata: Json = _without_server_fields(given["metadata"]) | {"namespace": namespace}
    as_given = {key: value for key, value in given.items() if key != "status"}
    annotations = {key: value for key, value in (metadata.get("annotations") or {}).items() if key != LAST_APPLIED}
    if LAST_APPLIED in old.get("annotations", {}):  # The next `kubectl apply` works out from it what to remove.
        applied = as_given | {"metadata": metadata | {"annotations": annotations}}
        annotations = annotations | {LAST_APPLIED: json.dumps(applied, sort_keys=True, separators=(",", ":")) + "\n"}
    carried = {
        "labels": old.get("labels", {}) | (metadata.get("labels") or {}),
        "annotations": old.get("annotations", {}) | annotations,
        "ownerReferences": old.get("ownerReferences") or metadata.get("ownerReferences"),
        "finalizers": [f for f in old.get("finalizers", ()) if f not in OWN_FINALIZERS] or metadata.get("finalizers"),
    }
    metadata = {key: value for key, value in (metadata | carried).items() if value}
    spec = json.loads(json.dumps(given["spec"]))
    if spec.get("replicas") is None:
        spec["replicas"] = base["spec"]["replicas"]
    if restarted := (_at(base, "spec.template.metadata.annotations") or {}).get(_RESTARTED):
        template = spec["template"]["metadata"]
        template["annotations"] = {_RESTARTED: restarted} | (template.get("annotations") or {})
    return as_given | {"metadata": metadata, "spec": spec}


def interim(manifest: Json, replicas: int) -> Json:
    """The set while its pods are replaced: its controller deletes no pod and no claim, and adds no replica."""
    held = {"replicas": replicas, "updateStrategy": {"type": "OnDelete"}, RETENTION: KEEP_CLAIMS}
    return manifest | {"spec": manifest["spec"] | held}


def templates(stateful_set: Json) -> dict[str, Json]:
    """The claim templates by name. The set must come from the server, because a file's are not validated."""
    return {entry["metadata"].get("name", ""): entry for entry in stateful_set["spec"].get("volumeClaimTemplates", ())}


def is_pod_of(stateful_set: Json, pod: str) -> bool:
    return re.fullmatch(re.escape(stateful_set["metadata"]["name"]) + "-[0-9]+", pod) is not None


def difference(old: Json, new: Json) -> list[str]:
    """A unified diff of two sets, both as the server gives them."""

    def lines(stateful_set: Json) -> list[str]:
        metadata = {key: dict(stateful_set["metadata"].get(key, {})) for key in ("labels", "annotations")}
        metadata["annotations"].pop(LAST_APPLIED, None)
        claims = [{key: entry[key] for key in ("metadata", "spec")} for entry in templates(stateful_set).values()]
        spec = stateful_set["spec"] | {"volumeClaimTemplates": claims}
        return yaml.safe_dump({"metadata": metadata, "spec": spec}, width=1 << 20).splitlines()

    return list(difflib.unified_diff(lines(old), lines(new), "current", "wanted", lineterm=""))
