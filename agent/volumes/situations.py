"""Every situation that a volume can be in. `plan.py` finds which one applies, and gives its action."""

from enum import Enum, auto

from agent.model.volume import Sample, SkipReason
from agent.volumes.facts import Fact
from agent.volumes.record import Origin, Window
from common.contract.volume import ClaimRef
from common.runtime.frozen import frozen


class Reason(Enum):
    """Why a PV is held, deleted or kept waiting. messages.py has the sentence for each."""

    # Why a volume that has no PV is published held. Those for unknown data also hold one whose PV is free.
    CLAIM_OUTLIVED_PV = auto()
    IN_USE_UNDER_OTHER_PV = auto()
    PV_DELETED_WITH_DATA = auto()
    MOVED_WITH_DATA = auto()
    WITHHELD_WITH_DATA = auto()
    KEY_MISSING = auto()
    DISK_OF_OTHER_PV = auto()
    SHARES_DRIVE_WITH_DATA = auto()
    MAY_BE_MISSING_VOLUME = auto()
    UNKNOWN_DATA_CLASS_HOLDS = auto()
    UNKNOWN_DATA_SHARED = auto()
    UNKNOWN_DATA_PREPARED = auto()
    UNKNOWN_DATA_LEDGER_LOST = auto()
    UNKNOWN_DATA_PATH_REUSED = auto()
    UNKNOWN_DATA_RETAINED = auto()

    # Why an existing PV is held.
    PV_FROM_THE_PAST = auto()
    CLAIM_DISPLACED = auto()
    RETAIN_UNDONE = auto()
    RESERVED_BUT_OTHER_VOLUME = auto()
    RESERVED_BUT_OVERLAPPING = auto()
    RELEASED_BUT_OTHER_VOLUME = auto()
    RELEASED_BUT_OTHER_DRIVE = auto()
    RETAINED_BY_OTHER_PV = auto()
    WRITTEN_WHILE_FREE = auto()

    # Why a PV is deleted.
    ABSENT = auto()
    INELIGIBLE = auto()
    WITHHELD = auto()
    OTHER_VOLUME = auto()
    REPLACED_BY_BLANK = auto()
    CONFIG_CHANGED = auto()
    PEER_PUBLISHED_FIRST = auto()
    OFFERED_BY_OTHER_INSTALLATION = auto()
    BACK_WITH_ITS_CLAIM = auto()
    EMPTIED = auto()
    UNKNOWN_DATA_CLASS_WIPES = auto()
    WIPED = auto()
    BACK_TO_ITS_POOL = auto()
    GONE_FROM_ITS_POOL = auto()

    # What a PV waits for.
    WAITS_FOR_VOLUME = auto()
    WAITS_FOR_OWN_VOLUME = auto()
    WAITS_FOR_HEALTH = auto()
    WAITS_FOR_READ = auto()
    WAITS_FOR_OVERLAP = auto()
    WAITS_FOR_PEER = auto()
    WAITS_FOR_OTHER_PV = auto()
    WAITS_FOR_FINALIZER = auto()
    WAITS_FOR_LABEL = auto()


# Nothing can be decided yet.


@frozen
class Needs:
    """The decision needs a fact that has not been fetched."""

    fact: Fact


class Unsettled:
    """The volume is slow to answer, or the view of its PV is about to change."""


# The volume has no PV of ours.


@frozen
class Ineligible:
    """The entry is no usable volume, or cannot be published now."""

    reason: SkipReason


@frozen
class PublishedByOthers:
    """A hand-made PV has its path, or another node has published this shared volume."""

    reason: SkipReason
    claim: ClaimRef | None


@frozen
class Blank:
    """It has no data, so it is published."""

    pv_name: str


@frozen
class Offerable:
    """It is not blank, but it was free before, or its class allows data that the agent knows nothing of."""

    pv_name: str


@frozen
class NotOffered:
    """It has no PV, and `eligibility.withheld` says why it gets none. An on-demand volume goes back to its pool."""

    reason: SkipReason


@frozen
class DataWithoutPv:
    """It has data that nobody gave up."""

    reason: Reason
    pv_name: str
    claim: ClaimRef


@frozen
class DeletedWithDelete:
    """Its PV was seen deleted with the policy Delete, and its claim is gone."""

    claim: ClaimRef


@frozen
class WipeNeedsPv:
    """As `DeletedWithDelete`, but the PV is created again first, because a Job, a deadline or others need one."""

    pv_name: str
    claim: ClaimRef


# The PV and the ledger do not agree yet.


class Untracked:
    """The volume's record is not tied to this PV yet, and it is safe to tie it."""


class Believed:
    """The PV has a change that needed a check, and has passed it."""


class PastButEmpty:
    """The PV is from the past, but its volume has no data to expose, so the PV is accepted."""


class RetainUndone:
    """A free PV from the past has lost the policy Retain."""


class Unlabelled:
    """The PV lacks the agent's label, so no watch reports its changes."""


@frozen
class Contradicted:
    """The PV would give away data that the ledger says is to be kept."""

    reason: Reason
    claim: ClaimRef


# The PV has no claim.


class Available:
    """The PV is free and needs nothing. It may still be set aside while a peer is withdrawn."""


@frozen
class ReadyToOffer:
    """The PV has the claimRef NOT_OFFERED and its volume has passed the checks, so the claimRef can be removed."""

    origin: Origin
    sample: Sample | None
    unknown_data: bool = False


class BeingRead:
    """The PV is set aside until all of its device has been read as zero."""


@frozen
class Sampled:
    """The PV stays as it is, and the ledger has something new to keep about its volume's contents."""

    origin: Origin
    sample: Sample | None


@frozen
class FreeWithData:
    """The PV is on offer or about to be, and its volume has data that nobody allowed it to have."""

    reason: Reason
    claim: ClaimRef


@frozen
class UnknownDataToWipe:
    """The PV is on offer or about to be, its volume may have unknown data, and its class has unknownData: Wipe."""

    claim: ClaimRef  # one that does not exist


@frozen
class Unfit:
    """The volume is gone, different, unhealthy, cordoned or in use elsewhere, so no claim may get it."""

    reason: Reason


@frozen
class Obsolete:
    """Nothing is wrong with the volume, but the PV is no longer needed as it is, for example after a wipe."""

    reason: Reason


# The PV has a claim, or is set aside for one.


class Bound:
    """The PV is bound, or set aside for one PVC, and needs nothing."""


@frozen
class BoundAndReplaced:
    """A blank volume has taken the place of the PV's own, or its own is blank after a reboot."""

    sample: Sample


class BoundAndRestored:
    """The PV's own volume has taken its place back from a replacement that nobody wrote to."""


@frozen
class BoundButOtherVolume:
    """The PV's path now leads to another volume, which has data."""

    claim: ClaimRef


@frozen
class OtherVolumeAtPath:
    """The PV is released or only set aside, and its path leads to a volume that it has no right to."""

    reason: Reason
    claim: ClaimRef
    take_over: bool  # from now on the PV stands for that volume, so that an operator can decide about it


# The PV is released.


class Retained:
    """Its policy is not Delete. This is also where a held volume stays."""


@frozen
class WipeDelayed:
    """It is released with the policy Delete, and its class's wipeAfter has not passed."""

    window: Window


class DeadlinePassed:
    """The PV still shows a deadline, which promises that its data is whole. That goes before the wipe begins."""


@frozen
class ReleasedWithDelete:
    """The volume at its path is the one that was released, so it is wiped."""

    claim: ClaimRef


class Terminating:
    """The PV is deleted, and Kubernetes is about to remove it."""


@frozen
class Blocked:
    """Something outside the agent keeps the PV from moving on."""

    reason: Reason


Situation = (
    Needs
    | Unsettled
    | Ineligible
    | PublishedByOthers
    | Blank
    | Offerable
    | NotOffered
    | DataWithoutPv
    | DeletedWithDelete
    | WipeNeedsPv
    | Untracked
    | Unlabelled
    | Contradicted
    | Believed
    | PastButEmpty
    | RetainUndone
    | Available
    | ReadyToOffer
    | BeingRead
    | Sampled
    | FreeWithData
    | UnknownDataToWipe
    | Unfit
    | Obsolete
    | Bound
    | BoundAndReplaced
    | BoundAndRestored
    | BoundButOtherVolume
    | OtherVolumeAtPath
    | Retained
    | WipeDelayed
    | DeadlinePassed
    | ReleasedWithDelete
    | Terminating
    | Blocked
)
