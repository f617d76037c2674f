"""The labels and annotations that the programs write and read. All are public interface."""

import hashlib

PREFIX = "local-volume-provisioner/"

HOSTNAME = "kubernetes.io/hostname"
PROVISIONED_BY = "pv.kubernetes.io/provisioned-by"
SELECTED_NODE = "volume.kubernetes.io/selected-node"  # the scheduler's annotation on a claim that needs a new volume

# Labels on PVs.
NODE = PREFIX + "node"  # label_value(the Node's name); also on the agent's Lease, and on a claim that needs the agent
SHARED_DISK = PREFIX + "shared-disk"  # a hash of the identity of a disk that several nodes see
DEVICE = PREFIX + "device"  # a hash of a mark of the device under a mount
KIND = PREFIX + "kind"
ROTATIONAL = PREFIX + "rotational"
MODEL = PREFIX + "model"  # a label cut to fit, and an annotation in full

# Annotations on PVs.
NODE_NAME = PREFIX + "node-name"
DISK = PREFIX + "disk"  # the identity of the volume that the PV stands for. A label of this name has its hash
REPLACED_DISK = PREFIX + "replaced-disk"  # the identity of the volume that had the claim's data before a blank one came
MARKS = PREFIX + "marks"  # all that a device is known by, such as its WWID, serial and slot
DATA_SEEN = PREFIX + "data-seen"  # the node's boot ID when the bound volume was last seen with data
SERIAL = PREFIX + "serial"
HELD = PREFIX + "held"  # why the volume is reserved
HELD_FOR = PREFIX + "held-for"  # the claimRef UID that reserves it; the hold ends when the claimRef changes
LAST_CLAIM = PREFIX + "last-claim"  # the agent's stamp, by which it tells an operator's edit from an old PV
SPEC_HASH = PREFIX + "spec-hash"  # a hash of the immutable fields as the agent asked for them
LABEL_KEYS = PREFIX + "label-keys"  # the labels that came from the config, so that they can go when it drops them
CLASS_POLICY = PREFIX + "class-policy"  # the reclaim policy that the StorageClass last gave
CLASS_MOUNT_OPTIONS = PREFIX + "class-mount-options"  # a hash of the mount options that it last gave
HEALTH = PREFIX + "health"  # "<Word>: <detail>", absent while healthy
RECOVERABLE = PREFIX + "recoverable"  # why the data of an unhealthy volume may still be read
STATUS = PREFIX + "status"  # "<Word>: <detail>": why the PV has not moved on
WIPED = PREFIX + "wiped"  # what the wipe before this PV achieved
WIPE_AT = PREFIX + "wipe-at"  # when a released volume's wipe is due. The agent removes this before the wipe begins
WIPE_NOW = PREFIX + "wipe-now"  # set by operators to the claimRef's UID, to wipe without waiting for wipeAfter
POOL = PREFIX + "pool"  # the volume group of a volume that was made on demand
OFFERED = PREFIX + "offered"  # when the agent told the scheduler again that the PV is free
CLEANUP = PREFIX + "cleanup"  # set by operators: "approved" or "never"
CLEANUP_ABSENCE = PREFIX + "cleanup-absence"  # ties an approval to one absence of the Node and to one claim
CLEANUP_STATUS = PREFIX + "cleanup-status"  # "<Word>: <why the cleanup controller leaves this stale PV>"

# For volumes on demand; see on_demand.py. The first two are on a Node, and are followed by the class's name.
ROOM = PREFIX + "room."  # a label: the largest volume that the node can make
POOLS = PREFIX + "pools."  # an annotation: the sizes of its pools, and the claims that it refuses
TOGETHER = PREFIX + "together"  # an annotation on a claim: the UIDs of its pod's new claims, served all or none

# On Leases.
REPORT = PREFIX + "report"  # an annotation: what its holder says of itself; see self_report.py
CONTROLLER = PREFIX + "controller"  # a label, with no value, on the controller's Lease

# The annotation on a LocalDrive that names the one installation that writes it.
INSTALLATION = PREFIX + "installation"

# The reason of the Event that quotes the API server when it refuses or alters one of the agent's writes. It is on the
# PV, or on the Node if the PV could not be created.
WRITE_REJECTED = "WriteRejected"
# The reason of the Event on a claim that gets no volume on demand. CSI provisioners use the same.
NOT_PROVISIONED = "ProvisioningFailed"

LABEL_LIMIT = 63


def digest(*parts: str) -> str:
    """32 hex digits that depend on every part, and on where each one ends."""
    return hashlib.sha256("\0".join(parts).encode(errors="surrogateescape")).hexdigest()[:32]


def shorten(name: str, limit: int) -> str:
    """The name if it fits, otherwise its start and a hash of the whole."""
    if len(name) <= limit:
        return name
    return f"{name[: limit - 17].rstrip('.-')}-{digest(name)[:16]}"


def label_value(name: str) -> str:
    """An object's name as a label value."""
    return shorten(name, LABEL_LIMIT)
