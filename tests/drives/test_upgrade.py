"""The identities that v0.1.0 stored, on PVs and in its ledger, still match their drives."""

import json
import shlex

import pytest

from common.contract import names
from common.kube.resources import VOLUMES
from lab.guest.agent import STATE_DIR
from tests.drives import layers
from tests.drives.case import MIB


def attribute(case, device, name):
    return case.run(f"cat /sys/class/block/$(basename $(realpath {device}))/{name}").strip()


def nvme_with_eui(case):
    drive = case.plug("nvme", eui=case.world_wide_name())
    case.boot()
    return drive.path, f"wwid:eui.{drive.eui:016x}"


def nvme_without_eui(case):
    drive = case.plug("nvme")
    case.boot()
    return drive.path, f"wwid:nvme.8086-{drive.serial.encode().hex()}-{b'QEMU NVMe Ctrl'.hex()}-00000001"


def scsi_with_wwn(case):
    disk = case.plug("scsi")
    case.boot()
    return disk.path, f"wwid:naa.{disk.wwn:x}"


def scsi_with_serial(case):
    disk = case.plug("scsi", wwn=0)
    case.boot()
    return disk.path, f"serial:QEMU%20HARDDISK:{disk.serial}"


def virtio_with_serial(case):
    drive = case.plug("virtio")
    case.boot()
    return drive.path, f"serial::{drive.serial}"


def without_serial(case, drive):
    case.boot()
    place = case.run(f"realpath /sys/block/{case.machine.kernel_name(drive)}/device").strip()
    return drive.path, f"weak:{place.removeprefix('/sys/devices/')}"


def virtio_without_serial(case):
    return without_serial(case, case.plug("virtio", serial=""))


def scsi_without_serial(case):
    return without_serial(case, case.plug("scsi", serial="", wwn=0))


def partition(case):
    disk = case.plug("scsi", size=case.size + 4 * MIB)
    case.boot()
    return layers.partition(case, disk.path), f"wwid:naa.{disk.wwn:x}:start:2048"


def partition_without_serial(case):
    drive = case.plug("virtio", size=case.size + 4 * MIB, serial="")
    case.boot()
    device = layers.partition(case, drive.path)
    return device, f"part:{case.run(f'sfdisk --part-uuid {drive.path} 1').strip().lower()}"


def multipath(case):
    disk = case.plug("scsi")
    case.second_path(disk)
    case.boot()
    return layers.multipath(case, disk), f"dm:mpath-3{disk.wwn:x}"


def layer(build, scheme):
    def make(case):
        disk = case.plug("scsi", size=case.size + 2 * MIB)
        case.boot()
        device = build(case, disk.path)
        return device, f"{scheme}:{attribute(case, device, f'{scheme}/uuid')}"

    return pytest.param(make, id=build.__name__)


SOURCES = [
    *(nvme_with_eui, nvme_without_eui, scsi_with_wwn, scsi_with_serial, scsi_without_serial),
    *(virtio_with_serial, virtio_without_serial, partition, partition_without_serial, multipath),
    *(layer(layers.logical_volume, "dm"), layer(layers.encrypted, "dm"), layer(layers.array, "md")),
]


def publish_as_before(case, path, identity):
    node = case.node.name
    annotations = {
        names.PROVISIONED_BY: f"local-volume-provisioner-{node}",
        names.NODE_NAME: node,
        names.DISK: identity,
    }
    here = {"matchExpressions": [{"key": names.HOSTNAME, "operator": "In", "values": [node]}]}
    spec = {
        "storageClassName": case.name,
        "capacity": {"storage": str(case.size)},
        "accessModes": ["ReadWriteOnce"],
        "persistentVolumeReclaimPolicy": "Delete",
        "local": {"path": path},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [here]}},
    }
    metadata = {"name": case.name, "labels": {names.NODE: node}, "annotations": annotations}
    case.cluster.api.create(VOLUMES, {"metadata": metadata, "spec": spec})


def write_the_old_ledger(node):
    volumes = [pv for pv in node.cluster.volumes(node.name) if pv.claim]
    disks = {
        pv.annotations[names.DISK]: {
            "state": "used",
            "path": pv.path,
            "pv_name": pv.name,
            "pv_uid": pv.uid,
            "version": pv.version,
            "bound": True,
            "condemned": False,
            "wipe": None,
            "wiped": "",
            "claim": {"namespace": pv.claim.namespace, "name": pv.claim.name, "uid": pv.claim.uid},
        }
        for pv in volumes
    }
    ledger = {"format": 1, "searched": True, "disks": disks, "links": {}, "pv_names": [pv.name for pv in volumes]}
    ledger["volumes"] = {pv.uid: pv.annotations[names.DISK] for pv in volumes}
    node.machine.run(f"mkdir {STATE_DIR}; printf %s {shlex.quote(json.dumps(ledger))} >{STATE_DIR}/ledger.json")


@pytest.mark.parametrize("source", SOURCES)
def test_a_volume_that_was_bound_before_the_upgrade_is_healthy_and_is_wiped(case, source):
    device, identity = source(case)
    publish_as_before(case, path := case.link(device), identity)
    pv = case.use(path)
    case.together(write_the_old_ledger)
    case.start_agent()
    assert not case.now(pv).health
    case.recycled(pv)
