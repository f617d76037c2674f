"""Keeps the scan of the host current, and with it the links of the drives that a deviceSelector takes or prepares."""

import math
import os
import posixpath
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import TYPE_CHECKING

import structlog

from agent.cluster.offers import Offers
from agent.cluster.view import ClusterView
from agent.config.model import Config, sources
from agent.drives.selector import Selection, Selector, Taken, Verdict
from agent.host.scan import Scan, Scanner
from agent.ledger.file import Ledger
from agent.model.volume import Link
from agent.pools.record import MAPPER, MAPPING_PREFIX
from common.contract.volume import PersistentVolume

if TYPE_CHECKING:
    from agent.pools.preparer import Preparer
log = structlog.get_logger()


class Depth(Enum):
    """How much of the host a rescan reads."""

    POOLS = auto()  # only the volumes that a pool has made since the last one
    LATE_ANSWERS = auto()  # also the answers that came too late for the last one
    EVERYTHING = auto()


class Discovery:
    def __init__(
        self,
        scanner: Scanner,
        selector: Selector,
        view: ClusterView,
        ledger: Ledger,
        offers: Offers,
        new_preparer: Callable[[], "Preparer"],
    ) -> None:
        self.scan = Scan()
        self.verdicts: Sequence[Verdict] = ()
        self.settles_in: float | None = None  # when a selected drive will have been left alone for long enough
        self.next_due = math.inf  # as in Preparation
        self._folders = Scan()  # as they were last read, without what the pools add
        self._selection: Selection | None = None
        self._scanner = scanner
        self._selector = selector
        self._view = view
        self._ledger = ledger
        self._offers = offers
        self._new_preparer = new_preparer
        self._preparer: Preparer | None = None

    def rescan(self, config: Config, depth: Depth = Depth.EVERYTHING) -> None:
        """Scans the folders, selects drives and updates their links.

        This comes before planning, so that no plan uses a stale link.
        """
        if self._preparer:
            self._preparer.record_results()
        pvs, _ = self._view.snapshot()
        afresh = depth is Depth.EVERYTHING
        scan = self._folders if depth is Depth.POOLS else self._observe_folders(config, pvs, afresh)
        if not (depth is Depth.POOLS and self._selection and self._selection.is_settled):
            taken = Taken.of(self._ledger.history, scan.entries, pvs, config, self._ledger.lost)
            self._selection = self._selector.select(config.classes, taken, afresh)
        selection = self._selection
        verdicts, self.settles_in = selection.verdicts, selection.settles_in
        links, preparation = self._record_links(config, selection), None
        if selection.to_prepare or self._ledger.history.groups:
            self._preparer = self._preparer or self._new_preparer()
            preparation = self._preparer.prepare(config, pvs, scan.entries, selection, self._view.demand())
            self._offers.tell_claims(preparation.allocation.refused.values(), preparation.allocation.unserved)
            links |= preparation.links
            verdicts = [preparation.verdicts.get((each.storage_class, each.device), each) for each in verdicts]
        self.verdicts = verdicts  # in one step, because other threads read them

        self.next_due = preparation.next_due if preparation else math.inf
        self._offers.update(preparation.offers if preparation else {}, config.classes)
        changed, link_problems = make_links(links)
        if changed:
            scan = self._observe_folders(config, pvs, afresh=any(entry.host_path in changed for entry in scan.entries))
        if preparation:
            scan = preparation.amend(scan, self.scan.entries)
        self.scan = replace(
            scan,
            problems=(*scan.problems, *link_problems, *filter(None, [self._offers.problem])),
            more_to_come=scan.more_to_come or selection.slow or selection.settles_in is not None,
            unselected=selection.with_data,
        )

    def _observe_folders(self, config: Config, pvs: Sequence[PersistentVolume], afresh: bool) -> Scan:
        published = {posixpath.normpath(pv.path) for pv in pvs}
        bound = {posixpath.normpath(pv.path) for pv in pvs if pv.phase == "Bound"}
        unwritten = {posixpath.normpath(pv.path) for pv in pvs if pv.unclaimed}
        replacements = (each for each in self._ledger.history.volumes.values() if each.is_unwritten_replacement)
        unwritten |= {name for each in replacements for name in (each.path, *each.marks)}
        scan = self._scanner.scan(config.classes, published, bound, afresh, unwritten)
        with_slots = [entry.volume.marks for entry in scan.entries if entry.volume and len(entry.volume.marks) > 1]
        if with_slots and any(map(self._ledger.history.known_volumes(pvs).changed_slot, with_slots)):
            scan = replace(scan, duplicated_marks=self._selector.read_devices().duplicated)
        self._folders = scan
        return scan

    def _record_links(self, config: Config, selection: Selection) -> dict[str, Link]:
        """Returns the links that may be made.

        Each is saved first, since a link that the ledger lacks is never fixed.
        """
        before = self._ledger.history
        folders = {settings.host_dir for _, _, settings in sources(config.classes)}
        links = {path: identity for path, identity in before.links.items() if posixpath.dirname(path) not in folders}
        links |= {path: link.identity for path, link in selection.links.items()}
        if links != before.links:
            with self._ledger.only_if_saved():
                self._ledger.put_links(links)
        return {path: link for path, link in selection.links.items() if path in self._ledger.history.links}


def make_links(links: Mapping[str, Link]) -> tuple[set[str], list[str]]:
    """The host paths of those that changed, and what went wrong. Only a symbolic link is ever removed."""
    changed, problems = set(), []
    for host_path, link in links.items():
        try:
            if link.via:
                os.makedirs(os.path.dirname(link.via), exist_ok=True)
            moved = bool(link.via) and _point(link.via, link.target) != link.target
            if (current := _point(link.path, link.via or link.target)) == (link.via or link.target) and not moved:
                continue
        except OSError as error:
            needs = "a deviceSelector needs to write its folder" + (" and /dev" if link.via else "")
            problems.append(f"cannot link {host_path}: {error.strerror}; {needs}")
            continue
        changed.add(host_path)
        if (link.target or current).startswith(f"{MAPPER}/{MAPPING_PREFIX}"):
            log.info("linked a slice" if link.target else "removed the link to a slice", link=host_path)
        elif not link.target:
            log.warning(
                "a selected disk is gone or given up, so its link is removed", link=host_path, disk=link.identity
            )
        else:
            log.info("linked a disk", link=host_path, target=link.target)
    return changed, problems


def _point(path: str, target: str) -> str:
    """Points the symlink at `target`, or removes it if `target` is empty. Returns where it led before."""
    current = os.readlink(path) if os.path.islink(path) else ""
    if current and current != target:
        os.unlink(path)
    if target and current != target:
        os.symlink(target, path)
    return current
