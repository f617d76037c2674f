"""What a host can build on its drives. Each function takes the path of a device, and gives that of the new one."""


def lvm(case, command, *devices):
    """It sees only those devices, since other tests are using the rest."""
    program, _, arguments = command.partition(" ")
    return case.run(f"{program} --devices $(realpath {' '.join(devices)} | paste -sd,) {arguments}")


def logical_volume(case, *devices, size=0):
    """It has the test's size unless one is given, so the devices need 2 MiB more than that."""
    lvm(case, f"vgcreate --physicalextentsize 1m {case.word} {' '.join(devices)}", *devices)
    lvm(case, f"lvcreate --name data --stripes {len(devices)} --size {size or case.size}b {case.word}", *devices)
    return f"/dev/{case.word}/data"


def array(case, *devices):
    """A mirror, which udev assembles again at each boot."""
    options = f"--run --force --assume-clean --homehost=any --metadata=1.2 --level=1 --raid-devices={len(devices)}"
    case.run(f"mdadm --create /dev/md/{case.word} {options} {' '.join(devices)}")
    return appears(case, f"/dev/md/{case.word}")


def encrypted(case, device):
    options = "--batch-mode --pbkdf=pbkdf2 --pbkdf-force-iterations=1000 --offset=4096"
    case.run(f"printf key | cryptsetup luksFormat {options} --key-file=- {device}")
    return unlocked(case, device, case.word)


def unlocked(case, device, name):
    case.run(f"printf key | cryptsetup open --key-file=- {device} {name}")
    return f"/dev/mapper/{name}"


def multipath(case, disk):
    """Takes the SCSI disk itself, and joins all paths to it."""
    case.run("modprobe --all dm_multipath dm_service_time")
    case.run(f"flock /run/multipath.lock multipath -v0 -i $(realpath {disk.path})")
    return appears(case, f"/dev/disk/by-id/dm-uuid-mpath-3{disk.wwn:x}")


def partition(case, device, size=0):
    return partitions(case, device, {1: (2048, (size or case.size) // 512)})[0]


def partitions(case, device, places):
    """Writes a new GPT. `places` has each partition's first sector and its number of sectors, by its number.

    It writes through a node of its own. udev watches the usual one, and would remove and add the partitions again
    while the test is already using their links.
    """
    node = f"/dev/{case.word}-unwatched"
    script = "".join(f"{node}{number}: start={start},size={size}\\n" for number, (start, size) in places.items())
    case.run(f"""
        cp -a $(realpath {device}) {node}
        printf '{script}' | sfdisk --quiet --label=gpt {node}
        rm {node}
    """)
    return [appears(case, f"{device}-part{number}") for number in places]


def appears(case, path):
    case.wait(lambda: case.run(f"if [ -b {path} ]; then echo there; fi"), f"{path} to appear")
    return path


def array_with_its_signature_at_the_end(case, device):
    """A mirror of one, in md's format 0.90. It is left stopped."""
    options = "--run --force --assume-clean --metadata=0.90 --level=1 --raid-devices=1"
    case.run(f"mdadm --create /dev/md/{case.word} {options} $(realpath {device})")
    case.run(f"until mdadm --stop /dev/md/{case.word}; do sleep 1; done; sync {device}")
