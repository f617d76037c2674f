"""Says where the links that a deviceSelector has made should lead now. It changes nothing itself."""

import os
import posixpath
from collections.abc import Collection, Mapping

from agent.config.model import ClassSettings, sources
from agent.drives.inspection import mismatch
from agent.host.devices import HostDevices
from agent.model.volume import WEAK, Entry, Link
from common.contract import names
from common.contract.volume import PersistentVolume

MAPPED = ("dm:LVM-", "dm:CRYPT-")  # how the identities of slices begin


def lost_links(
    entries: Collection[Entry], pvs: Collection[PersistentVolume], classes: Mapping[str, ClassSettings]
) -> dict[str, str]:
    """A reinstalled node has neither ledger nor links, but each claimed PV names its drive. A slot is no proof,
    and a slice is linked again once its group is found.
    """
    present = {entry.host_path for entry in entries}
    return {
        pv.path: identity
        for pv in pvs
        for settings in (classes[pv.storage_class].sources if pv.storage_class in classes else ())
        if settings.device_selector and belongs(pv.path, settings)
        if pv.claim and pv.published and pv.path not in present and not os.path.lexists(_seen_at(pv.path, settings))
        if not (identity := pv.annotations.get(names.DISK, WEAK)).startswith((WEAK, *MAPPED))
    }


def belongs(host_path: str, settings: ClassSettings) -> bool:
    folder, name = posixpath.split(host_path)
    return folder == settings.host_dir and settings.includes(name)


def _seen_at(host_path: str, settings: ClassSettings) -> str:
    return f"{settings.folder}/{posixpath.basename(host_path)}"


def existing_links(
    host: HostDevices, classes: Mapping[str, ClassSettings], made: Mapping[str, str], in_use: Collection[str]
) -> dict[str, Link]:
    """Each link follows its drive. One is forgotten when nothing is left of it, or an operator has retired it.

    `made` maps each link's host path to its identity. `in_use` has the identities that have a PV, or may hold data.
    """
    links = {}
    for host_path, identity in made.items():
        folder, name = posixpath.split(host_path)
        candidates = sorted(
            (source for _, _, source in sources(classes)), key=lambda settings: not settings.includes(name)
        )
        if not (settings := next((each for each in candidates if each.host_dir == folder), None)):
            continue
        path, rule = _seen_at(host_path, settings), settings.device_selector
        current = os.readlink(path) if os.path.islink(path) else ""
        if current == _via(host, identity) and os.path.islink(current):
            current = os.readlink(current)
        if not current and identity not in in_use:
            continue  # it has to pass every check again
        same = [device for device in host.devices if device.identity == identity and device.number and device.size]
        if not same:
            unsure = current and os.path.realpath(current) in host.unreadable
            links[host_path] = new_link(host, identity, path, current if unsure else "")
        elif current or (rule and any(not mismatch(rule, device, host) for device in same)):
            # Multipath keeps its paths busy, so the link goes to the device on top of them.
            linked = host.device_at(current) if current else None
            device = max(same, key=lambda device: (len(device.below), device is linked))
            targets = host.link_targets(device)
            links[host_path] = new_link(host, identity, path, current if current in targets else targets[0])
    return links


def new_link(host: HostDevices, identity: str, path: str, target: str) -> Link:
    """A slot or a kernel name may be another drive's at the next boot, when pods can start before the agent does."""
    return Link(identity, path, target, via=_via(host, identity) if target and "/by-id/" not in target else "")


def _via(host: HostDevices, identity: str) -> str:
    return f"{host.sysfs.dev}/local-volume-provisioner/{names.digest(identity)}"
