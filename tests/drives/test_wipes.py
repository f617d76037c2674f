"""A wiped device is really free: of its tenant's data, partitions, arrays and logical volumes."""

import re

import pytest

from tests.drives import layers
from tests.drives.case import MIB, is_zero, thorough

KINDS = ["nvme", thorough("scsi"), thorough("virtio")]
STACKS = ["md", "lvm"]


def claimed(case, *drives):
    case.boot()
    paths = [case.link(drive.path, f"drive{number}") for number, drive in enumerate(drives)]
    case.start_agent()
    return [case.bind(case.offered(path)) for path in paths]


def children(case, drive):
    """The partitions and holders that the kernel knows it to have."""
    return case.run(f"lsblk --list --noheadings --output KNAME {drive.path}").split()[1:]


def build(case, stack, *devices):
    """A tenant's stack, active on the host. Gives its device, which has the tenant's data."""
    device = layers.array(case, *devices) if stack == "md" else layers.logical_volume(case, *devices, size=6 * MIB)
    case.write(device, "stacked")
    return device


def names_holder_and_command(case, pv, device):
    holder = rf"{case.word}|{case.run(f'basename $(realpath {device})').strip()}\b"
    command = r"mdadm (--stop|-S)|[vl][gv]change|dmsetup remove"

    def told():
        status = str(case.now(pv).status)
        return re.search(holder, status) and re.search(command, status)

    case.wait(told, "the status to name the holder and a command")


@pytest.mark.parametrize("kind", KINDS)
def test_all_of_a_released_drive_is_zeroed_and_nothing_else(case, kind):
    released, kept = case.plug(kind), case.plug(kind)
    pv, other = claimed(case, released, kept)
    case.write(other.path, "kept")
    case.run(
        f"yes | dd of={pv.path} bs=1M count={case.size // MIB} iflag=fullblock oflag=direct conv=fsync status=none"
    )
    case.recycled(pv)
    assert is_zero(released.medium)
    assert case.read(other.path) == "kept"


@pytest.mark.parametrize("kind", KINDS)
def test_the_kernel_forgets_a_tenants_partitions_without_the_help_of_udev(case, kind):
    drive = case.plug(kind)
    (pv,) = claimed(case, drive)
    name = case.machine.kernel_name(drive)
    # Left to itself, udev rereads the table when a writer closes the device, unless the device is busy just then.
    case.run(f"""
        echo 'KERNEL=="{name}", OPTIONS:="nowatch"' >/etc/udev/rules.d/99-{case.word}.rules
        udevadm control --timeout=300 --reload
        udevadm trigger --action=change --settle /dev/{name}
    """)
    layers.partition(case, drive.path, size=4 * MIB)
    assert children(case, drive)
    case.recycled(pv)
    assert children(case, drive) == []


@pytest.mark.parametrize("layout", [thorough("one drive"), "two drives", thorough("a partition")])
@pytest.mark.parametrize("stack", STACKS)
def test_an_idle_stack_on_released_drives_is_deactivated_and_wiped(case, stack, layout):
    drives = [case.plug("scsi") for _ in range(2 if layout == "two drives" else 1)]
    volumes = claimed(case, *drives)
    devices = [drive.path for drive in drives]
    build(case, stack, *([layers.partition(case, *devices, size=8 * MIB)] if layout == "a partition" else devices))
    for pv in volumes:
        case.release(pv)
    for pv, drive in zip(volumes, drives, strict=True):
        case.offered(pv.path)
        assert is_zero(drive.medium)
        assert children(case, drive) == []


@pytest.mark.parametrize("stack", STACKS)
def test_an_open_stack_is_named_and_left_until_it_is_closed(case, stack):
    drive = case.plug("scsi")
    (pv,) = claimed(case, drive)
    device = build(case, stack, drive.path)
    user = case.run(f"exec 3<{device}; sleep infinity >/dev/null 2>&1 & echo $!")
    case.release(pv)
    names_holder_and_command(case, pv, device)
    assert case.read(device) == "stacked"
    case.run(f"kill {user}")
    case.offered(pv.path)
    assert is_zero(drive.medium)


@pytest.mark.parametrize("other", ["bound", thorough("retained"), thorough("not a volume")])
@pytest.mark.parametrize("stack", STACKS)
def test_a_stack_that_reaches_a_drive_which_is_not_due_is_named_and_left(case, stack, other):
    drives = [case.plug("scsi"), case.plug("scsi")]
    pv, *rest = claimed(case, *drives[: 1 if other == "not a volume" else 2])
    device = build(case, stack, *(drive.path for drive in drives))
    if other == "retained":
        case.set_policy(rest[0], "Retain")
        case.release(rest[0])
    case.release(pv)
    names_holder_and_command(case, pv, device)
    case.settle()
    assert case.read(device) == "stacked"
    assert all(children(case, drive) for drive in drives)
