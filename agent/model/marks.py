"""A volume is recognised by all of its marks, such as a WWID, a serial and a slot, and not by any one of them.

A mark is "<kind>:<value>". It leaves out numbers that the kernel assigns, such as `host3`, and names that a person can
change. The slot is where a drive is plugged in, and its mark starts with `weak:`. An identity is the name under which a
volume was first recorded. The volume keeps that name for as long as its marks agree with the recorded ones.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache
from urllib.parse import quote

from agent.model.volume import WEAK, Marks
from common.contract import names

START = ":start:"  # a partition has each mark of its drive, followed by this and its first sector
_WWID = "wwid:"
_WORLDWIDE = re.compile(r"wwid:(naa\.|uuid\.|eui\.(?!525400))")  # QEMU gives each machine the same EUIs
_MULTIPATH = re.compile(r"dm:mpath-(?:([23])([0-9a-f]+)|(eui\.[0-9a-f]+))(?=:|$)")
_LUKS = re.compile(r"(dm:CRYPT-LUKS\d-[0-9a-f]{32})-.*?(?=:start:|$)")  # it ends in the mapping's name
_MADE_UP_NVME = re.compile(r"wwid:nvme\.[0-9a-f]{4}-((?:[0-9a-f]{2})+)-((?:[0-9a-f]{2})+)-([0-9a-f]{8})")
_COUNTED = re.compile(r"/(?:virtio|host)\d+(?=[/:]|$)|/target\d+:\d+:\d+(?=/)|(?<=/)\d+:(?=\d+:\d+:\d+(?:$|:start))")


def escaped(text: str) -> str:
    """Text from a device or a path, as printable ASCII with no spaces."""
    return quote(text, safe="/:@+=,", errors="surrogateescape")


def tidy(text: str) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())


@lru_cache(maxsize=4096)  # each pass asks several times for each volume
def as_mark(identity: str) -> str:
    """Turns an identity into a mark, by dropping the parts that can change while the device stays the same.

    An identity with no stored marks is matched through this mark.
    """
    if match := _MULTIPATH.match(identity):
        return f"{_WWID}{match[3] or ('naa.' if match[1] == '3' else 'eui.') + match[2]}{identity[match.end() :]}"
    if match := _MADE_UP_NVME.match(identity):  # the kernel's stand-in for a drive that has no EUI
        serial, model = (escaped(tidy(bytes.fromhex(match[n]).decode(errors="surrogateescape"))) for n in (1, 2))
        return f"serial:{model}:{serial}:{int(match[3], 16)}{identity[match.end() :]}"
    return _COUNTED.sub("", identity) if identity.startswith(WEAK) else _LUKS.sub(r"\1", identity)


def agree(recorded: Marks, found: Marks, same_slot: bool = False) -> bool:
    """Whether some mark is the same and none differs. Only then may the found volume be wiped as the recorded one.

    A drive can move, so the slot is compared only if neither side has another mark. With `same_slot` the slot must also
    match if the two sides share a mark but have no WWIDs to compare, because two drives can have one serial.
    """
    if set(recorded).isdisjoint(found):  # most pairs end here, and a node with many drives compares thousands
        return False
    if recorded == found and len(found) == 1:
        return True
    one, other = by_kind(recorded), by_kind(found)
    kinds = one.keys() & other.keys()
    if one.keys() | other.keys() != {WEAK} and not (same_slot and _WWID not in kinds and len(kinds) > 1):
        kinds.discard(WEAK)
    return bool(kinds) and all(one[kind] == other[kind] for kind in kinds)


def resemble(one: Marks, other: Marks) -> bool:
    """Whether any mark but the slot points to the same drive, even if another contradicts it."""
    drives = [{mark.partition(START)[0] for mark in marks if not mark.startswith(WEAK)} for marks in (one, other)]
    return not drives[0].isdisjoint(drives[1])


def lasting(marks: Iterable[str]) -> list[str]:
    """The marks that stay the same when the volume moves to another slot or node."""
    return [mark for mark in marks if not mark.startswith(WEAK)]


def is_worldwide(mark: str) -> bool:
    """Whether the mark is globally unique. Serials and filesystem UUIDs repeat across cloned and virtual machines."""
    return _WORLDWIDE.match(mark) is not None


def marks_of_drive(marks: Marks) -> Marks:
    """The marks of the whole drive, given the marks of that drive or of one of its partitions."""
    return tuple(mark.partition(START)[0] for mark in marks if START in mark) or marks


def merged(recorded: Marks, found: Marks) -> Marks:
    """Keeps recorded marks of kinds that were not found, because one kernel may hide a mark that the next shows."""
    if recorded == found and len(found) == 1:
        return recorded
    return tuple(sorted((by_kind(recorded) | by_kind(found)).values()))


def by_kind(marks: Iterable[str]) -> dict[str, str]:
    return {f"{mark.partition(':')[0]}:": mark for mark in marks}


class KnownVolumes:
    """The volumes that the ledger or a PV names, by their marks."""

    def __init__(self, marks: Mapping[str, Marks]) -> None:
        """Where two identities fit one volume, the earlier in `marks` is taken."""
        self._marks = marks
        self._rank = {identity: rank for rank, identity in enumerate(marks)}
        self._with_mark: dict[str, list[str]] = defaultdict(list)
        for identity, its_marks in marks.items():
            for mark in its_marks:
                self._with_mark[mark].append(identity)

    def identify(self, own_identity: str, marks: Marks, duplicated: Collection[str] = ()) -> str:
        """The identity under which a volume is known, or else an unused one for it.

        `duplicated` are the marks that several present drives have, and that therefore need the slot to agree too.
        """
        if known := self._agreeing(marks, same_slot=bool(duplicated) and any(mark in duplicated for mark in marks)):
            return known
        names_for_it = (own_identity, *marks, f"{own_identity}@{names.digest(*marks)[:8]}")
        return next((name for name in names_for_it if name not in self._marks), names_for_it[-1])

    def changed_slot(self, marks: Marks) -> bool:
        """Whether the volume matches a known serial in another slot, and so may be a second drive with that serial."""
        return self._agreeing(marks, same_slot=False) != self._agreeing(marks, same_slot=True)

    def _agreeing(self, marks: Marks, same_slot: bool) -> str:
        named = self._with_mark.get(marks[0], []) if len(marks) == 1 else []
        if len(named) == 1 and self._marks[named[0]] == marks:  # Each pass asks this of every mount and every slice.
            return named[0]
        candidates = {identity for mark in marks for identity in self._with_mark.get(mark, ())}
        fitting = (identity for identity in candidates if agree(self._marks[identity], marks, same_slot))
        return min(fitting, key=self._rank.__getitem__, default="")
