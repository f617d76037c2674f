"""Which marks make two sightings one volume. tests/drives has the same on a real kernel."""

import pytest

from agent.model.marks import KnownVolumes, agree, as_mark, merged, resemble

WWID, OTHER_WWID, SERIAL, OTHER_SERIAL = "wwid:eui.1", "wwid:eui.2", "serial:M:S1:1", "serial:M:S2:1"
SLOT, OTHER_SLOT = "weak:pci0000:00/0000:00:07.0", "weak:pci0000:00/0000:00:08.0"
LUKS = "dm:CRYPT-LUKS2-" + "ab" * 16


@pytest.mark.parametrize(
    ("identity", "mark"),
    [
        ("dm:mpath-35000c500aa", "wwid:naa.5000c500aa"),
        ("dm:mpath-20025385b", "wwid:eui.0025385b"),
        ("dm:mpath-eui.0025385b", "wwid:eui.0025385b"),
        ("dm:mpath-1IET_1", "dm:mpath-1IET_1"),
        (f"{LUKS}-my-name", LUKS),
        (f"wwid:nvme.8086-{b'S 1  '.hex()}-{b'A Model'.hex()}-0000000a", "serial:A%20Model:S%201:10"),
        (f"wwid:nvme.8086-{b'S1'.hex()}-{b'M'.hex()}-00000001:start:2048", "serial:M:S1:1:start:2048"),
        (f"{SLOT}/virtio5", SLOT),
        (f"{SLOT}/virtio5:start:2048", f"{SLOT}:start:2048"),
        (f"{SLOT}/virtio6/host3/target3:0:2/3:0:2:1", f"{SLOT}/0:2:1"),
        ("weak:vfat:/dev/sdb1:/", "weak:vfat:/dev/sdb1:/"),
        ("ext:0123:/host1/virtio2", "ext:0123:/host1/virtio2"),
    ],
)
def test_a_mark_holds_nothing_that_is_counted_or_renamed(identity, mark):
    assert as_mark(identity) == as_mark(mark) == mark


@pytest.mark.parametrize(
    ("recorded", "found", "same", "same_if_the_slot_counts"),
    [
        ((WWID, SERIAL, SLOT), (WWID, SERIAL, OTHER_SLOT), True, True),
        ((WWID, SERIAL, SLOT), (SERIAL, SLOT), True, True),
        ((WWID,), (WWID, SERIAL, SLOT), True, True),
        ((SERIAL, SLOT), (SERIAL, OTHER_SLOT), True, False),
        ((WWID, SERIAL, SLOT), (WWID, OTHER_SERIAL, SLOT), False, False),
        ((WWID, SERIAL, SLOT), (OTHER_WWID, SERIAL, SLOT), False, False),
        ((WWID, SLOT), (SERIAL, SLOT), False, False),
        ((SLOT,), (SERIAL, SLOT), False, False),
        ((SLOT,), (SLOT,), True, True),
        ((SLOT,), (OTHER_SLOT,), False, False),
        ((WWID,), (f"{WWID}:start:2048",), False, False),
    ],
)
def test_marks_agree_if_one_is_the_same_and_none_differs(recorded, found, same, same_if_the_slot_counts):
    assert (agree(recorded, found), agree(found, recorded)) == (same, same)
    assert agree(recorded, found, same_slot=True) == same_if_the_slot_counts


def test_any_mark_but_the_slot_makes_a_resemblance():
    assert resemble((WWID, SERIAL), (WWID, OTHER_SERIAL))
    assert resemble((f"{WWID}:start:2048",), (WWID,))
    assert not resemble((SERIAL, SLOT), (OTHER_SERIAL, SLOT))


def test_a_mark_that_goes_is_remembered():
    assert merged((WWID, SERIAL, SLOT), (SERIAL, OTHER_SLOT)) == (SERIAL, OTHER_SLOT, WWID)


def test_a_drive_keeps_its_identity_and_another_never_gets_it():
    known = KnownVolumes({WWID: (WWID, SERIAL, SLOT)})
    assert known.identify(SERIAL, (SERIAL, OTHER_SLOT)) == WWID
    assert known.identify(WWID, (OTHER_SERIAL, SLOT, WWID)) == OTHER_SERIAL
    assert known.identify(SERIAL, (SERIAL, OTHER_SLOT), duplicated={SERIAL}) == SERIAL
    assert (known.changed_slot((SERIAL, OTHER_SLOT)), known.changed_slot((WWID, OTHER_SLOT))) == (True, False)
