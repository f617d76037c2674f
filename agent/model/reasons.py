"""The codes for why an entry is skipped, and why a PV is held, withdrawn or kept waiting."""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto


class Reason(Enum):
    """plan/classify.py and its helpers give these, and plan/messages.py has the sentence for each."""

    # Why a volume that has no PV is published held. Those for unknown data also hold one whose PV is free.
    CLAIM_OUTLIVED_PV = auto()
    IN_USE_UNDER_OTHER_PV = auto()
    PV_DELETED_WITH_DATA = auto()
    MOVED_WITH_DATA = auto()
    HANDED_ON_BUT_RETIRING = auto()
    KEY_MISSING = auto()
    DISK_OF_OTHER_PV = auto()
    SHARES_DRIVE_WITH_DATA = auto()
    MAY_BE_MISSING_VOLUME = auto()
    UNKNOWN_DATA_CLASS_HOLDS = auto()
    UNKNOWN_DATA_SHARED = auto()
    UNKNOWN_DATA_PREPARED = auto()
    UNKNOWN_DATA_LEDGER_LOST = auto()
    UNKNOWN_DATA_PATH_REUSED = auto()

    # Why an existing PV is held.
    PV_FROM_THE_PAST = auto()
    CLAIM_DISPLACED = auto()
    RETAIN_UNDONE = auto()
    RESERVED_BUT_OTHER_VOLUME = auto()
    RESERVED_BUT_OVERLAPPING = auto()
    RELEASED_BUT_OTHER_VOLUME = auto()
    RELEASED_BUT_OTHER_DRIVE = auto()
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
    WIPED = auto()

    # What a PV waits for.
    WAITS_FOR_VOLUME = auto()
    WAITS_FOR_OWN_VOLUME = auto()
    WAITS_FOR_HEALTH = auto()
    WAITS_FOR_READ = auto()
    WAITS_FOR_OVERLAP = auto()
    WAITS_FOR_RETAINING_PV = auto()
    WAITS_FOR_PEER = auto()
    WAITS_FOR_OTHER_PV = auto()
    WAITS_FOR_FINALIZER = auto()
    WAITS_FOR_LABEL = auto()


class SkipReason(StrEnum):
    """The values are public: they are the `reason` label of the metric `skipped_entries`."""

    BAD_NAME = "bad-name"
    CLASS_FOLDER = "class-folder"
    CONFIG_REJECTED = "config-rejected"
    CORDONED = "cordoned"
    DANGLING_LINK = "dangling-link"
    FOREIGN_PV = "foreign-pv"
    MOVED = "moved"
    NO_ACCESS = "no-access"
    NO_HOSTNAME = "no-hostname"
    NO_MEDIUM = "no-medium"
    NO_RECOVERY_KEY = "no-recovery-key"
    NO_STORAGE_CLASS = "no-storage-class"
    NOT_A_DISK = "not-a-disk"
    NOT_ENCRYPTED = "not-encrypted"
    NOT_MOUNTED = "not-mounted"
    OVERLAP = "overlap"
    PATTERN = "pattern"
    PREPARING = "preparing"
    READING = "reading"
    REBUILDING = "rebuilding"
    SHARED = "shared"
    UNHEALTHY = "unhealthy"
    UNREADABLE = "unreadable"
    WRONG_MODE = "wrong-mode"


@dataclass(frozen=True, slots=True)
class Skip:
    """Why an entry is not published. Programs look at `reason`, and the rest is only ever shown."""

    reason: SkipReason
    problem: str
    remedy: str = ""

    @property
    def detail(self) -> str:
        return f"{self.problem}; {self.remedy}" if self.remedy else self.problem
