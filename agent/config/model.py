"""Every setting, with its default. docs/configuration.md describes them."""

import difflib
import posixpath
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, ValidationInfo, field_validator, model_validator
from pydantic.alias_generators import to_camel
from pydantic_core import PydanticCustomError

from agent.config.values import (
    Bytes,
    ClassName,
    Command,
    Folder,
    Glob,
    LabelKey,
    LabelValue,
    Mode,
    NamePattern,
    PvLabelKey,
    Seconds,
    Substring,
    UserId,
    matches,
    one_of,
)
from agent.model.wipe import FSCLEAN, QUICK_RESET, BuiltIn
from common.kube.documents import Json

NEAR_MISS = 0.75  # difflib's ratio; catches `blockCleaner` and `cleanerCommand` for `blockCleanerCommand`
MOST_SLICES = 256  # LVM's metadata for this many fits in the first MiB of a drive
SMALLEST_SLICE = 4 << 20
LONGEST_WINDOW = 366 * 24 * 3600
_SMALLEST_FILESYSTEM = {"xfs": 300 << 20, "btrfs": 109 << 20}  # their mkfs refuses a smaller device


def _refuse(key: str, problem: str) -> PydanticCustomError:
    return PydanticCustomError("key", "{problem}", {"key": key, "problem": problem})


class Section(BaseModel):
    """Keys match in any letter case, and an empty one is the same as none."""

    model_config = ConfigDict(frozen=True, alias_generator=to_camel, defer_build=True)
    only_known_keys: ClassVar[bool] = True  # otherwise an unknown key that is no near miss only warns

    @classmethod
    def keys(cls) -> dict[str, str]:
        return {str(field.alias).lower(): str(field.alias) for field in cls.model_fields.values()}

    @model_validator(mode="before")
    @classmethod
    def _match_keys(cls, written: object, info: ValidationInfo) -> object:
        if not isinstance(written, dict):
            return {} if written is None else written
        known = cls.keys()
        matched: Json = {}
        for key, value in written.items():
            if (name := known.get(key.lower())) in matched:
                raise _refuse(key, "is given twice; remove one")
            if name:
                matched[name] = value
            elif near := difflib.get_close_matches(key.lower(), known, 1, NEAR_MISS):
                raise _refuse(key, f"is not a setting; did you mean {known[near[0]]}?")
            elif cls.only_known_keys:
                raise _refuse(key, f"is not a setting; use {', '.join(known.values())}")
            elif key.lower() in ClassSettings.keys() | DeviceSelector.keys():
                raise _refuse(key, "is in the wrong place; indent it under its class or deviceSelector")
            elif speaks_of_prepare({key: value}):
                raise _refuse(key, f"is not a setting; indent {', '.join(Prepare.keys().values())} under prepare")
            elif isinstance(info.context, list):
                info.context.append(key)
        return {key: value for key, value in matched.items() if value not in (None, "") or key == "deviceSelector"}

    def encode(self) -> Json:
        """As the API server would return it, without empty fields."""
        return self.model_dump(mode="json", by_alias=True, exclude_defaults=True)


class Requirement(Section):
    key: LabelKey
    operator: Annotated[str, one_of("In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt")]
    values: tuple[LabelValue, ...] = ()

    @model_validator(mode="after")
    def _values_fit(self) -> Self:
        if bool(self.values) == (self.operator in ("Exists", "DoesNotExist")):
            raise _refuse("operator", f"{self.operator} {'takes no' if self.values else 'needs'} values")
        return self


class SelectorTerm(Section):
    match_expressions: tuple[Requirement, ...] = ()
    match_fields: tuple[Requirement, ...] = ()


class Toleration(Section):
    key: str = ""
    operator: Annotated[str, one_of("Equal", "Exists", "Gt", "Lt")] = ""
    value: str = ""
    effect: Annotated[str, one_of("NoSchedule", "PreferNoSchedule", "NoExecute")] = ""
    toleration_seconds: int | None = None


class DeviceSelector(Section):
    types: tuple[Annotated[str, one_of("disk", "part", "loop", "mpath")], ...] = ("disk",)
    min_size: Bytes = 0
    max_size: Bytes | None = None
    rotational: bool | None = None
    vendors: tuple[Substring, ...] = ()
    models: tuple[Substring, ...] = ()
    paths: tuple[Glob, ...] = ()
    exclude_paths: tuple[Glob, ...] = ()
    max_count: NonNegativeInt | None = None
    settle_time: Seconds = 60  # so that a disk that someone is just setting up is left alone

    @model_validator(mode="after")
    def _selects_something(self) -> Self:
        if all(getattr(self, name) == () for name in self.model_fields_set - {"settle_time"}):
            raise ValueError("is empty; give it a rule, such as types: [disk] to take every blank disk")
        if self.max_size is not None and self.max_size < self.min_size:
            raise _refuse("maxSize", "is below minSize, so nothing can match; swap them")
        return self


class Prepare(Section):
    stripe: bool = False
    min_drives: int = 1
    slices: int = 1
    slice_size: Bytes | None = None
    encrypt: bool = False
    recovery_key: bool = True
    crypt_queues: bool = False
    on_demand: bool = False

    @model_validator(mode="before")
    @classmethod
    def _nothing_is_empty(cls, written: object) -> object:
        """Elsewhere an empty key is the same as none, but an `encrypt:` that lost its value must not mean false."""
        for key, value in written.items() if isinstance(written, dict) else ():
            if key.lower() == "encrypt" and value in (None, ""):
                raise _refuse(key, "has no value; give true or false")
        return written

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.min_drives < 1:
            raise _refuse("minDrives", "must be 1 or more")
        if self.min_drives > 1 and not self.stripe:
            raise _refuse("minDrives", "applies only to a stripe; set stripe: true, or remove it")
        if not 1 <= self.slices <= MOST_SLICES:
            raise _refuse("slices", f"must be from 1 to {MOST_SLICES}")
        if self.slice_size is not None and "slices" in self.model_fields_set:
            raise _refuse("sliceSize", "cannot be given together with slices; remove one")
        if self.on_demand and (self.slice_size is not None or "slices" in self.model_fields_set):
            raise _refuse("onDemand", "gives each claim its own size; remove slices and sliceSize")
        if self.slice_size is not None and self.slice_size < SMALLEST_SLICE:
            raise _refuse("sliceSize", "is below 4Mi; give it a unit, as in 500Gi")
        return self


def speaks_of_prepare(written: object) -> bool:
    """Whether any key in it, at any depth, is `prepare` or one of its settings, or is close to one."""
    if not isinstance(written, dict):
        return isinstance(written, list) and any(map(speaks_of_prepare, written))
    words = ["prepare", *Prepare.keys()]
    return any(
        difflib.get_close_matches(key.lower(), words, 1, NEAR_MISS) or speaks_of_prepare(value)
        for key, value in written.items()
    )


class TopFolderSettings(Section):
    owner: UserId | None = None
    group: UserId | None = None
    mode: Mode | None = None


class FolderSettings(Section):
    """What each discovery folder of a class has of its own. Those in moreFolders add their labels to the class's."""

    host_dir: Folder
    mount_dir: Folder | None = None
    name_pattern: NamePattern = ("*",)
    labels: dict[PvLabelKey, LabelValue] = {}
    device_selector: DeviceSelector | None = None

    @field_validator("device_selector", mode="before")
    @classmethod
    def _empty_selector_is_not_none(cls, value: object) -> object:
        return value or {}

    @property
    def folder(self) -> str:
        """The discovery folder as this process sees it."""
        return self.mount_dir or self.host_dir

    def includes(self, entry: str) -> bool:
        return any(matches(glob, entry) for glob in self.name_pattern)


class ClassSettings(FolderSettings):
    only_known_keys = False

    volume_mode: Annotated[str, one_of("Filesystem", "Block")] = "Filesystem"
    access_mode: Annotated[str, one_of("ReadWriteOnce", "ReadWriteOncePod", "ReadOnlyMany", "ReadWriteMany")] = (
        "ReadWriteOnce"
    )
    fs_type: str = ""
    selector: tuple[SelectorTerm, ...] = ()
    block_cleaner_command: Command | None = None
    filesystem_cleaner_command: Command | None = None
    wipe_after: Seconds = 0
    wipe_timeout: Seconds = 0  # none: zeroing a large hard disk takes a day, and a limit would only restart it
    wipe_rate: Bytes = 0  # a second; none
    unknown_data: Annotated[str, one_of("Publish", "Hold", "Wipe")] = "Hold"
    verify_disk_identity: bool = True
    min_volumes: NonNegativeInt = 0
    top_folder: TopFolderSettings = Field(default_factory=TopFolderSettings)
    more_folders: tuple[FolderSettings, ...] = ()
    prepare: Prepare | None = None  # for the drives of each of the class's rules

    @model_validator(mode="after")
    def _has_drives_to_prepare(self) -> Self:
        if not self.prepare:
            return self
        folders: list[FolderSettings] = [self, *self.more_folders]
        if not (rules := [each.device_selector for each in folders if each.device_selector]):
            raise _refuse("prepare", "builds only on drives that a deviceSelector takes; add one")
        if self.shared:
            raise _refuse("prepare", "cannot build on drives that other nodes share; remove it, or the selector")
        if not self.verify_disk_identity:
            raise _refuse("prepare", "needs verifyDiskIdentity; remove verifyDiskIdentity: false")
        if any(rule.max_count and rule.max_count < self.prepare.min_drives for rule in rules):
            raise _refuse("prepare", "has a minDrives above the deviceSelector's maxCount; lower it")
        patterns = (pattern for each in folders if each.device_selector for pattern in each.name_pattern)
        if self.prepare.on_demand and not all(pattern.endswith("*") for pattern in patterns):
            raise _refuse(
                "namePattern", "must end in * with onDemand, since the links end in random numbers; change it"
            )
        if self.prepare.on_demand and not self.prepare.encrypt and self._cleaner_may_leave_data:
            problem = "may leave data, which the next volume of an unencrypted onDemand pool would show"
            raise _refuse("blockCleanerCommand", f"{problem}; remove it, or set encrypt: true")
        return self

    @model_validator(mode="after")
    def _folders_differ(self) -> Self:
        folders: list[FolderSettings] = [self, *self.more_folders]
        places = [(each.host_dir, each.name_pattern) for each in folders]
        if len(set(places)) < len(places):
            raise _refuse("moreFolders", "repeats a hostDir; give each rule its own hostDir or namePattern")
        return self

    @field_validator("wipe_after")
    @classmethod
    def _window_has_a_deadline(cls, seconds: float) -> float:
        if seconds > LONGEST_WINDOW:
            raise ValueError("is longer than a year; to keep data for good, use the reclaim policy Retain")
        return seconds

    @field_validator("wipe_rate")
    @classmethod
    def _rate_lets_a_wipe_end(cls, rate: int) -> int:
        if 0 < rate < 10**6:
            raise ValueError(f"is {rate} bytes a second, and no wipe would end; give it a unit, as in 200Mi")
        return rate

    @field_validator("block_cleaner_command", "filesystem_cleaner_command")
    @classmethod
    def _built_in_arguments(cls, command: tuple[str, ...]) -> tuple[str, ...]:
        BuiltIn.parse(command)
        return command

    @property
    def shared(self) -> bool:
        return bool(self.selector)

    @property
    def reads_new_devices_whole(self) -> bool:
        """A class that publishes unknown data, or whose wipe leaves most data in place, has no use for that."""
        cleaner = BuiltIn.parse(self.block_cleaner_command) if self.block_cleaner_command else None
        return (self.shared or self.unknown_data != "Publish") and cleaner != BuiltIn(QUICK_RESET)

    @property
    def keeps_crypt_queues(self) -> bool:
        return self.prepare is None or self.prepare.crypt_queues

    @property
    def wipes_unknown_data(self) -> bool:
        """On a shared disk, it may be another node's."""
        return self.unknown_data == "Wipe" and not self.shared

    @property
    def smallest_filesystem(self) -> int:
        return _SMALLEST_FILESYSTEM.get(self.fs_type, 0)

    @property
    def smallest_device(self) -> int:
        """The size below which the kubelet could not format a device of this class."""
        return self.smallest_filesystem if self.volume_mode == "Filesystem" else 0

    @property
    def _cleaner_may_leave_data(self) -> bool:
        cleaner = BuiltIn.parse(self.block_cleaner_command) if self.block_cleaner_command else None
        return self.has_own_block_cleaner or (cleaner is not None and cleaner.name in (QUICK_RESET, FSCLEAN))

    @property
    def has_own_block_cleaner(self) -> bool:
        return self.block_cleaner_command is not None and BuiltIn.parse(self.block_cleaner_command) is None

    @cached_property
    def sources(self) -> tuple["ClassSettings", ...]:
        """The settings for each of the class's folders, its own first."""
        changes = (vars(more) | {"labels": self.labels | more.labels} for more in self.more_folders)
        return tuple(self.model_copy(update=change | {"more_folders": ()}) for change in ({}, *changes))


def sources(classes: Mapping[str, ClassSettings]) -> list[tuple[str, int, ClassSettings]]:
    """Every discovery folder: its class's name, its place among that class's, and its settings."""
    return [(name, n, source) for name in sorted(classes) for n, source in enumerate(classes[name].sources)]


class Config(Section):
    only_known_keys = False

    classes: dict[ClassName, ClassSettings] = Field({}, alias="storageClassMap")
    node_labels: tuple[PvLabelKey, ...] = Field((), alias="nodeLabelsForPV")
    labels: dict[PvLabelKey, LabelValue] = Field({}, alias="labelsForPV")
    set_owner: bool = Field(False, alias="setPVOwnerRef")
    use_node_name_only: bool = False
    use_job_for_cleaning: bool = False
    job_tolerations: tuple[Toleration, ...] = ()
    remove_taint: bool = Field(False, alias="removeNodeNotReadyTaint")
    taint_key: LabelKey = Field("", alias="provisionerNotReadyNodeTaintKey")
    min_resync_period: Seconds = 300
    use_alpha_api: bool = Field(False, alias="useAlphaAPI")
    _paused: frozenset[str] = frozenset()

    @property
    def paused(self) -> frozenset[str]:
        """The classes that publish nothing new, because a newer config that was rejected would prepare their drives."""
        return self._paused

    @property
    def on_demand_classes(self) -> list[str]:
        return [name for name, settings in self.classes.items() if settings.prepare and settings.prepare.on_demand]

    def pausing(self, classes: frozenset[str]) -> Self:
        config = self.model_copy()
        config._paused = classes
        return config

    def serves(self, host_path: str) -> bool:
        """Whether that path would be an entry of any class."""
        folder, name = posixpath.split(posixpath.normpath(host_path))
        return any(settings.host_dir == folder and settings.includes(name) for _, _, settings in sources(self.classes))

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.use_alpha_api:
            raise _refuse("useAlphaAPI", "is for Kubernetes before 1.10, which is not supported; remove it")
        if self.remove_taint and not self.taint_key:
            raise _refuse("removeNodeNotReadyTaint", "needs the taint's key in provisionerNotReadyNodeTaintKey")
        return self
