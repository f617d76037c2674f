"""Keeps the scan of the host current, and with it the links of the drives that a deviceSelector takes."""

import posixpath
from collections.abc import Sequence
from dataclasses import replace

from agent.apply.links import make_links
from agent.cluster.view import ClusterView
from agent.config.model import Config, sources
from agent.host.scan import Scan, Scanner
from agent.host.selection.selector import Selection, Selector, Taken, Verdict
from agent.ledger.file import Ledger
from agent.model.marks import KnownVolumes
from common.contract.volume import PersistentVolume


class Discovery:
    def __init__(self, scanner: Scanner, selector: Selector, view: ClusterView, ledger: Ledger) -> None:
        self.scan = Scan()
        self.verdicts: Sequence[Verdict] = ()
        self.settles_in: float | None = None  # when a selected drive will have been left alone for long enough
        self._scanner = scanner
        self._selector = selector
        self._view = view
        self._ledger = ledger

    def rescan(self, config: Config, afresh: bool = True) -> None:
        """A small pass of its own, which comes first so that no plan is made from a stale link.

        Unless `afresh`, it only takes in the late answers to the last scan.
        """
        pvs, _ = self._view.snapshot()
        scan = self._observe_folders(config, pvs, afresh)
        taken = Taken.of(self._ledger.history, scan.entries, pvs, config.classes)
        selection = self._selector.select(config.classes, taken)

        changed, link_problems = self._apply_links(config, selection)
        if changed:
            scan = self._observe_folders(config, pvs, afresh=True)
        self.verdicts, self.settles_in = selection.verdicts, selection.settles_in
        self.scan = replace(
            scan,
            problems=(*scan.problems, *link_problems),
            more_to_come=scan.more_to_come or selection.slow or selection.settles_in is not None,
            unselected=selection.with_data,
        )

    def _observe_folders(self, config: Config, pvs: Sequence[PersistentVolume], afresh: bool) -> Scan:
        published = {posixpath.normpath(pv.path) for pv in pvs}
        bound = {posixpath.normpath(pv.path) for pv in pvs if pv.phase == "Bound"}
        scan = self._scanner.scan(config.classes, published, bound, afresh)
        known = KnownVolumes.of(self._ledger.history, pvs)
        if any(entry.volume and known.changed_slot(entry.volume.marks) for entry in scan.entries):
            return replace(scan, duplicated_marks=self._selector.read_devices().duplicated)
        return scan

    def _apply_links(self, config: Config, selection: Selection) -> tuple[bool, list[str]]:
        """A link goes into the ledger before it is made, because one that is not there would never be corrected."""
        before = self._ledger.history
        folders = {settings.host_dir for _, _, settings in sources(config.classes)}
        links = {path: identity for path, identity in before.links.items() if posixpath.dirname(path) not in folders}
        links |= {path: link.identity for path, link in selection.links.items()}
        self._ledger.history = replace(before, links=links)
        if links != before.links and not self._ledger.save():
            self._ledger.history = before
        return make_links({path: link for path, link in selection.links.items() if path in self._ledger.history.links})
