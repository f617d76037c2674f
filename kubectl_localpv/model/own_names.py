"""The labels, annotations and object names that only the plugin uses."""

from common.contract import names

RESTORE = names.PREFIX + "restore"  # An annotation on a PV: what a restore that is under way has to put back.
DISPLACED = names.PREFIX + "displaced"  # An annotation on a PV: the UID of its claim, which gave way to a restored one.
# A finalizer on a claim that is being replaced, and a label on placeholder pods.
REBINDING = names.PREFIX + "rebinding"
WAKE = names.PREFIX + "wake"  # An annotation that is set and removed again, to make a controller look at an object.
MOVE = names.PREFIX + "move"  # A label on everything that a move creates.

PART_OF = "app.kubernetes.io/part-of=local-volume-provisioner"  # The chart puts this label on all that it makes.

MOVE_PREFIX = "localpv-move-"


def move_record(claim: str) -> str:
    """The ConfigMap in which a move of that claim is saved. The move's other objects start with this name."""
    return names.shorten(MOVE_PREFIX + claim, 48)


def source_claim(claim: str) -> str:
    """The temporary claim that has the source from the moment the workload stops."""
    return f"{move_record(claim)}-from"


def destination_claim(claim: str) -> str:
    """The temporary claim that has the destination until the copy is verified."""
    return f"{move_record(claim)}-to"
