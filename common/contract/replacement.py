"""The rules for giving up a claim whose drive is dead, which the plugin and the cleanup controller share."""

import re
from collections.abc import Collection, Mapping, Sequence
from enum import StrEnum
from typing import Self

from common.contract import names
from common.contract.conditions import Condition, Health
from common.contract.pod import Pod
from common.contract.stateful_set import owner_of, pod_names
from common.contract.volume import ClaimRef, PersistentVolume
from common.kube.documents import Json
from common.runtime.frozen import frozen

# Any other problem, such as a read-only or swapped disk, may leave the data whole, so it needs a person. So does one
# of these if the agent adds the annotation `recoverable`.
DEAD = frozenset({Health.MISSING, Health.FAILING, Health.REPLACED})
REPLACEMENT_STATUS = names.PREFIX + "replacement-status"  # The controller writes "<ReplacementStatus>: <why>" there.
# A logical volume's UUID starts with its group's, and an encrypted slice's name with its group's name.
_IN_A_VOLUME_GROUP = re.compile(r"dm:(?:LVM-(\w{32})|CRYPT-LUKS2-\w{32}-(localpv--\w+)-slice)")
# A mount's `disk` annotation is "<type>:<identifier>:<mounted folder>", and a loop device's is "loop:<file>".
_MOUNT = re.compile(r"((?:weak:)?[^:]+:.+?):/")


class ReplacementStatus(StrEnum):
    WAITING = "Waiting"
    PAUSED = "Paused"
    OPTED_OUT = "OptedOut"
    REPLACING = "Replacing"  # This is written before the claim is deleted, so that the next leader can finish.


def is_dead(volume: PersistentVolume) -> bool:
    return is_reported_dead(volume.labels, volume.annotations)


def is_out_of_order(volume: PersistentVolume) -> bool:
    """It is dead, or its data may be whole but the agent may never be able to wipe it."""
    return volume.health.code in DEAD and names.SHARED_DISK not in volume.labels


def is_reported_dead(labels: Mapping[str, str], annotations: Mapping[str, str]) -> bool:
    """Whether the PV's data cannot be read. The report on a shared disk tells only how one of its nodes sees it."""
    health = Condition.parse(annotations.get(names.HEALTH, ""))
    return health.code in DEAD and names.RECOVERABLE not in annotations and names.SHARED_DISK not in labels


def volume_group_of(annotations: Mapping[str, str]) -> str:
    """What the PVs of one LVM volume group have in common. It is empty for any other."""
    found = _IN_A_VOLUME_GROUP.match(annotations.get(names.DISK, ""))
    return found[1] or found[2] if found else ""


def filesystem_of(annotations: Mapping[str, str]) -> str:
    """What the PVs of one filesystem's folders have in common. It is empty for a device."""
    mount = _MOUNT.match(annotations.get(names.DISK, ""))
    return mount[1] if mount else ""


def recovered_too_late(volume: str, claim: ClaimRef) -> str:
    return (
        f"{volume} is no longer dead, so its pods were left running. The claim {claim} is already deleted, and goes "
        f"when they stop. To keep its data, run now: kubectl localpv restore pv/{volume}"
    )


@frozen(kw_only=True)
class Workload:
    """What uses one claim."""

    pods: tuple[Pod, ...] = ()
    made_again_by: str = ""  # This is known to make the claim again, as in "the StatefulSet db".
    replicas_down: tuple[str, ...] = ()  # These other replicas are absent, not Ready, or being replaced themselves.
    other_claims: tuple[str, ...] = ()  # These belong to the other replicas.

    @classmethod
    def of(cls, claim: str, pods: Sequence[Pod], sets: Sequence[Json], deleted_claims: Collection[str]) -> Self:
        """The arguments are those of the claim's namespace. Pods of one controller count as replicas of each other."""
        users = tuple(pod for pod in pods if claim in pod.claims)
        controllers = {pod.controller for pod in users} - {""}
        others = {pod.name for pod in pods if pod.controller in controllers and not pod.finished}
        own = {pod.name for pod in users}
        maker = next((f"its pod's {pod.controller}" for pod in users if pod.controller and claim in pod.ephemeral), "")
        for stateful_set in sets:
            name = stateful_set["metadata"]["name"]
            replicas = set(pod_names(stateful_set))
            made_for = {owner[0]} if (owner := owner_of(claim, stateful_set)) else set()
            if made_for or f"StatefulSet {name}" in controllers:
                others |= replicas
                own |= made_for
            if made_for & replicas and "deletionTimestamp" not in stateful_set["metadata"]:
                maker = f"the StatefulSet {name}"
        peers = [pod for pod in pods if pod.name in others - own]
        up = {pod.name for pod in peers if pod.ready and not any(name in deleted_claims for name in pod.claims)}
        return cls(
            pods=users,
            made_again_by=maker,
            replicas_down=tuple(sorted(others - own - up)),
            other_claims=tuple(name for pod in peers for name in pod.claims),
        )
