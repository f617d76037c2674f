"""What must hold just before a wipe. Each check raises Refused, and any other error refuses too."""

import errno
import os
import posixpath
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from agent.host import mounts
from agent.host.contents import DIRECT
from agent.host.disk import BLOCK, Disk, NotAVolume
from agent.host.identify import open_disk
from agent.host.sysfs import Sysfs
from agent.plan.naming import shared_disk_label
from agent.wipe.order import Order, Refused
from common.contract import names
from common.contract.volume import PersistentVolume
from common.kube.api import Api
from common.kube.resources import CLAIMS, VOLUMES


def ask_server(api: Api, order: Order) -> None:
    """Live reads, never a cache. The PV comes last, to keep the time between it and the wipe short."""
    claim_is_gone(api, order)
    if order.shared:
        no_other_node_has_it(api, order)
    pv_is_still_released(api, order)


def pv_is_still_released(api: Api, order: Order) -> None:
    document = api.get(VOLUMES, order.pv_name)
    pv = PersistentVolume.decode(document) if document else None
    if order.pv_deleted:
        if pv and (pv.uid == order.pv_uid or posixpath.normpath(pv.path) == order.host_path):
            raise Refused(f"{order.pv_name} was not deleted after all")
    elif not (pv and order.allowed_by(pv) and posixpath.normpath(pv.path) == order.host_path):
        raise Refused(f"{order.pv_name} is no longer released with policy Delete")


def claim_is_gone(api: Api, order: Order) -> None:
    claim = api.get(CLAIMS, order.claim.name, order.claim.namespace)
    if claim and claim["metadata"]["uid"] == order.claim.uid:
        bound_elsewhere = claim["status"].get("phase") == "Bound" and claim["spec"]["volumeName"] != order.pv_name
        if not bound_elsewhere:
            way_out = f"kubectl delete pvc -n {order.claim.namespace} {order.claim.name}"
            raise Refused(f"the claim {order.claim} still exists; to give up its data, run {way_out}")


def no_other_node_has_it(api: Api, order: Order) -> None:
    query = {"labelSelector": f"{names.SHARED_DISK}={shared_disk_label(order.identity)}"}
    for document in api.items(VOLUMES, query=query):
        if document["metadata"]["uid"] != order.pv_uid:
            raise Refused(f"{document['metadata']['name']} stands for the same shared disk; delete that PV")


@contextmanager
def the_recorded_disk(order: Order, exclusive: bool = True, write: bool = False) -> Iterator[tuple[int, Disk]]:
    """Opens the disk, and makes sure of it on that very descriptor.

    Closing a device that was open for writing makes udev probe it and raise an event, so check without `write` first.
    """
    if posixpath.dirname(order.path) != order.folder or posixpath.basename(order.path) in ("", ".", ".."):
        raise Refused(f"{order.path} is outside {order.folder}, the folder of its class")
    with ExitStack() as stack:
        try:
            flags = DIRECT | (os.O_RDWR if write else os.O_RDONLY) | (os.O_EXCL if exclusive else 0)
            descriptor, disk = stack.enter_context(open_disk(order.path, flags))
        except NotAVolume as error:
            raise Refused(f"{order.host_path}: {error}") from None
        except OSError as error:
            if error.errno == errno.EBUSY:
                raise Refused(f"{order.host_path} is still mounted or in use; see lsblk on the node") from None
            raise Refused(f"{order.host_path} cannot be opened: {error.strerror}; check the disk") from None
        if (disk.identity, disk.kind) != (order.identity, order.kind):
            raise Refused(f"{order.host_path} is now {disk.identity}, not {order.identity}")
        if exclusive and disk.kind == BLOCK:
            no_loop_is_stacked(order, disk)
        elif exclusive:
            nothing_is_mounted_inside(order, descriptor)
        yield descriptor, disk


def no_loop_is_stacked(order: Order, disk: Disk) -> None:
    sysfs = Sysfs()
    device = sysfs.by_number(disk.device)
    if device and (loops := sysfs.loops_on(device)):
        way_out = f"if no pod uses it, run losetup -d /dev/{loops[0]} on the node"
        raise Refused(f"{order.host_path} is in use by {loops[0]}; {way_out}")


def nothing_is_mounted_inside(order: Order, descriptor: int) -> None:
    table = mounts.read()
    if not (own := table.get(mounts.mount_id(descriptor))):
        raise Refused(f"{order.host_path} has just been unmounted; mount it again")
    for mount in table.values():
        if mount.parent == own.id:
            inside = order.host_path + mount.point.removeprefix(own.point)
            raise Refused(f"{inside} is another mount inside the volume; unmount it on the node")
