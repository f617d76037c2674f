"""Everything that `explain` may need. Each kind of object is read once, and only if a subject needs it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import cache, cached_property, partial

from common.contract.drive import LocalDrive
from common.contract.objects import Claim
from common.contract.pod import Pod
from common.contract.volume import PersistentVolume
from common.kube.api import Api
from common.kube.documents import Json
from common.kube.errors import Forbidden
from common.kube.resources import CLAIMS, PODS, STATEFUL_SETS, VOLUMES
from kubectl_localpv.model.fullness import Fullness
from kubectl_localpv.model.holder import Holder
from kubectl_localpv.model.rejection import Rejection
from kubectl_localpv.model.storage import NodeIndex, Storage
from kubectl_localpv.observe.agents import read_agents_if_allowed
from kubectl_localpv.observe.drives import read_drives_if_possible
from kubectl_localpv.observe.fullness import Measured, read_fullness
from kubectl_localpv.observe.rejections import last_agent_write, read_rejections
from kubectl_localpv.observe.storage import is_being_deleted, read_advertised, read_claim, read_classes, read_nodes


class Snapshot:
    def __init__(self, api: Api, namespace: str, with_taints: bool, warn: Callable[[str], None]) -> None:
        self._api = api
        self._namespace = namespace
        self._with_taints = with_taints  # Whole Nodes are many times the size of their labels.
        self._warn = warn
        self._is_being_deleted = cache(partial(is_being_deleted, api))
        self._measured: dict[str, Measured] = {}
        self.agent_writes: dict[str, datetime | None] = {}  # Reading `volumes` fills this in.

    @cached_property
    def claims(self) -> dict[str, Claim]:
        listed = map(Claim.decode, self._api.items(CLAIMS, self._namespace))
        return {claim.name: self._with_its_fate(claim) for claim in listed}

    def _with_its_fate(self, claim: Claim) -> Claim:
        """Kubernetes deletes a namespace's claims only after its pods, but nothing can save them meanwhile."""
        return replace(claim, deleting=True) if self._is_being_deleted(claim.namespace) else claim

    @cached_property
    def pods(self) -> dict[str, Pod]:
        return {pod.name: pod for pod in map(Pod.decode, self._api.items(PODS, self._namespace))}

    @cached_property
    def stateful_sets(self) -> dict[str, Json]:
        return {entry["metadata"]["name"]: entry for entry in self._api.items(STATEFUL_SETS, self._namespace)}

    @cached_property
    def volumes(self) -> dict[str, PersistentVolume]:
        volumes = {}
        for document in self._api.items(VOLUMES):
            volume = PersistentVolume.decode(document)
            volumes[volume.name], self.agent_writes[volume.name] = volume, last_agent_write(document)
        return volumes

    @cached_property
    def drives(self) -> list[LocalDrive]:
        return read_drives_if_possible(self._api)

    @cached_property
    def nodes(self) -> NodeIndex:
        return read_nodes(self._api, labels_only=not self._with_taints)

    @cached_property
    def storage(self) -> Storage:
        return Storage(
            claims=self.claims,
            classes=read_classes(self._api),
            volumes=self.volumes,
            nodes=self.nodes,
            advertised=read_advertised(self._api),
            pods=list(self.pods.values()),
        )

    def claim_of(self, volume: PersistentVolume) -> Claim | None:
        if not volume.claim or not volume.claim_uid or volume.released:
            return None
        with suppress(Forbidden):
            here = volume.claim.namespace == self._namespace
            claim = self.claims.get(volume.claim.name) if here else read_claim(self._api, volume.claim)
            return self._with_its_fate(claim) if claim and claim.uid == volume.claim_uid else None
        return None

    @cached_property
    def agents(self) -> list[Holder] | None:
        return read_agents_if_allowed(self._api, self._warn)

    def measured_on(self, node: str) -> Measured:
        if node not in self._measured:
            own = (volume for volume in self.volumes.values() if volume.path and self.nodes.node_of(volume) == node)
            self._measured[node] = read_fullness(self._api, own, self.nodes)
        return self._measured[node]

    def fullness_of(self, volume: PersistentVolume) -> Fullness | None:
        is_in_use = volume.phase == "Bound" and volume.mode == "Filesystem"
        return self.measured_on(self.nodes.node_of(volume)).volumes.get(volume.name) if is_in_use else None

    @property
    def unmeasured(self) -> str:
        """Why some of the volumes that were asked about could not be measured."""
        return next((each.gap for each in self._measured.values() if each.gap), "")

    @cached_property
    def rejections(self) -> list[Rejection]:
        try:
            return read_rejections(self._api)
        except Forbidden:
            self._warn("Warning: refused writes were not checked; that needs list on events in the namespace default")
            return []
