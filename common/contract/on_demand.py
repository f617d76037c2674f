"""What the three programs agree on about volumes that are made when a claim asks for one.

1. Each agent labels its Node with the largest volume that it can make for a class.
2. The controller keeps one CSIStorageCapacity for each such label, by which the scheduler selects a Node for a claim.
3. The controller copies that Node's name to a label on the claim, since a watch cannot select by annotation.
4. The agent makes the volume and its PV. If it cannot, it lowers its label and lists the claim as refused.
5. The controller sends a refused claim back to the scheduler.
"""

import hashlib
import json
import math
from collections.abc import Mapping
from dataclasses import asdict
from typing import Self

from common.contract import names
from common.contract.objects import Claim, StorageClass
from common.runtime.frozen import frozen
from common.runtime.units import format_bytes, parse_bytes

MIB = 1 << 20
# The scheduler's cost grows with the number of sizes in use. With this many, rounding down loses less than 5%.
SIZES_PER_DOUBLING = 14
_DOMAIN = ".local-volume-provisioner.internal"
_SERVED_MODES = (("ReadWriteOnce",), ("ReadWriteOncePod",))


def provisioner_of(storage_class: str) -> str:
    """The StorageClass's provisioner, as the chart names it. It is also a CSIDriver's name, which is short."""
    fits = len(storage_class + _DOMAIN) <= names.LABEL_LIMIT
    return (storage_class if fits else hashlib.sha256(storage_class.encode()).hexdigest()[:16]) + _DOMAIN


def room_label(storage_class: str) -> str:
    """The key of the Node's label, whose value is an `offered_size`."""
    return names.ROOM + names.shorten(storage_class, 57)


def pools_annotation(storage_class: str) -> str:
    """The key of the Node's annotation, whose value is a `Pools`."""
    return names.POOLS + names.shorten(storage_class, 57)


def offered_size(room: int) -> str:
    """`room` bytes, rounded down to one of the sizes that all Nodes share."""
    if room < MIB:
        return "0"
    step = math.floor(math.log2(room // MIB) * SIZES_PER_DOUBLING) + 1
    while (size := math.ceil(2 ** (step / SIZES_PER_DOUBLING)) * MIB) > room:
        step -= 1
    return format_bytes(size)


def offered_bytes(label: str) -> int:
    """Anyone who may edit a Node can set the label, so a value that is no size counts as no room."""
    try:
        return max(parse_bytes(label), 0)
    except ValueError:
        return 0


@frozen(kw_only=True)
class Pools:
    """One node's pools of one class, added up. The sizes are in bytes."""

    size: int = 0
    free: int = 0  # what new volumes can have now
    largest: int = 0  # the largest new volume
    zeroing: int = 0  # what will be free once it has been zeroed
    problem: str = ""  # why some or all of the pools take no claims
    refused: tuple[str, ...] = ()  # the UIDs of the claims that the controller is to send back to the scheduler

    @classmethod
    def of(cls, annotations: Mapping[str, str], storage_class: str) -> Self | None:
        """From a Node's annotations. None if no agent has written them."""
        try:
            found = json.loads(annotations[pools_annotation(storage_class)])
            sizes = {key: int(found[key]) for key in ("size", "free", "largest", "zeroing")}
            return cls(**sizes, problem=str(found["problem"]), refused=tuple(map(str, found["refused"])))
        except (KeyError, TypeError, ValueError, OverflowError, RecursionError):
            return None

    def encode(self) -> str:
        return json.dumps(asdict(self), separators=(",", ":"))


def why_not_served(claim: Claim, storage_class: StorageClass) -> str:
    """Why no volume is made for the claim on any node, with the way out. The scheduler checks none of this."""
    if not storage_class.waits_for_pod:
        problem = f'the StorageClass "{storage_class.name}" binds immediately, so no node is ever selected'
        return f"{problem}; create it again with volumeBindingMode: WaitForFirstConsumer"
    if claim.access_modes not in _SERVED_MODES:
        problem = f"it asks for {' and '.join(claim.access_modes)}, and a new volume is written by one node"
        return f"{problem}; create the claim again with only ReadWriteOnce or ReadWriteOncePod"
    if claim.data_source:
        problem = f"it asks for a copy of {claim.data_source}, and there are no clones or snapshots"
        return f"{problem}; create the claim again without dataSource and dataSourceRef, and copy the data in"
    if claim.selector:
        return "it has a selector, which only an existing PV can match; create the claim again without one"
    if claim.attributes_class:
        return "it has a volumeAttributesClassName, which needs a CSI driver; create the claim again without one"
    return ""
