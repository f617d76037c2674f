"""`--check`: what the agent would make of this config on this node. It needs no cluster and changes nothing."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from agent.config.load import load, read_folder
from agent.drives.selector import Selector, Taken
from agent.host.scan import Scan, Scanner
from agent.ledger.file import Ledger, LedgerError
from agent.ledger.history import History
from agent.model.pvs import upstream_name
from agent.model.volume import BLOCK, Entry, Skip, SkipReason, capacity
from agent.volumes import eligibility, messages
from agent.volumes.contents import is_read_whole_when_new
from agent.volumes.facts import Snapshot, VolumeFacts
from agent.volumes.pairing import identified, pair
from common.contract.objects import Node
from common.runtime.clock import Clock
from common.runtime.logs import printable
from common.runtime.tasks import HUNG_AFTER
from common.runtime.units import format_bytes

T = TypeVar("T")


def check(config_dir: Path, state_dir: Path, node_name: str, clock: Clock) -> int:
    loaded = load(read_folder(config_dir))
    config = loaded.config
    ledger = Ledger(state_dir, clock)
    lost_ledger = ledger.lost if state_dir.is_dir() else ""
    try:
        history = ledger.read()
    except (OSError, ValueError, LedgerError):
        history = History()
    scanner = Scanner(clock, 0, lambda: None)
    scan = _once_answered(lambda: scanner.scan(config.classes, afresh=False), _is_unfinished, clock)
    blank = {path: found for entry in scan.entries for path, found in _blank(scanner, entry, clock).items()}
    snapshot = Snapshot(
        node=Node(name=node_name, labels={}),
        config=config,
        history=history,
        lost_ledger=lost_ledger,
        entries=identified(scan.entries, history, ()),
    )
    volumes = sorted(pair(snapshot), key=lambda facts: facts.path)
    selector = Selector(clock, lambda: None, patient=False)
    taken = Taken.of(history, scan.entries, (), config, lost_ledger)
    selection = _once_answered(lambda: selector.select(config.classes, taken), lambda found: found.slow, clock)
    layouts: list[tuple[str, str]] = []
    if selection.to_prepare or history.groups:
        from agent.pools.preview import preview  # the agent loads this module, and may have no need for that one

        layouts += preview(
            config=config,
            history=history,
            entries=scan.entries,
            selection=selection,
            state_dir=state_dir,
            node_name=node_name,
            clock=clock,
        )

    lines = [f"warning: {warning}" for warning in loaded.warnings]
    for name, settings in sorted(config.classes.items()):
        folders = ", ".join(dict.fromkeys(source.host_dir for source in settings.sources))
        lines.append(f"class {name}: {settings.volume_mode} volumes in {folders}")
        own = [facts for facts in volumes if facts.entry and facts.entry.storage_class == name]
        lines += [f"  {_describe(facts, blank.get(facts.path))}" for facts in own] or ["  no entries"]
        lines += [f"  device   {v.device}: {v.code}: {v.detail}" for v in selection.verdicts if v.storage_class == name]
        lines += [f"  prepare  {line}" for storage_class, line in layouts if storage_class == name]
    lines += [] if config.classes else ["no class is configured"]
    lines += [f"warning: {notice}" for notice in scan.notices] + [f"error: {problem}" for problem in scan.problems]
    report = "\n".join(map(printable, lines))
    print(report.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))
    return 1 if scan.problems else 0


def _once_answered(ask: Callable[[], T], is_slow: Callable[[T], bool], clock: Clock) -> T:
    """Asks again while a drive is slow to answer, until that counts as a hang."""
    deadline = clock.monotonic() + HUNG_AFTER + 1
    while is_slow(answer := ask()) and clock.monotonic() < deadline:
        clock.sleep(0.5)
    return answer


def _is_unfinished(scan: Scan) -> bool:
    return bool(scan.unlisted_folders) or any(entry.pending for entry in scan.entries)


def _blank(scanner: Scanner, entry: Entry, clock: Clock) -> dict[str, bool | Skip]:
    def is_slow(found: dict[str, bool | Skip]) -> bool:
        return any(isinstance(each, Skip) and each.reason is SkipReason.READING for each in found.values())

    return _once_answered(lambda: scanner.blank({entry.host_path: entry}), is_slow, clock)


def _describe(facts: VolumeFacts, blank: bool | Skip | None) -> str:
    entry, volume = facts.entry, facts.volume
    assert entry
    obstacle = eligibility.obstacle(facts) or eligibility.too_small(facts)
    if skip := messages.skip(obstacle, facts) if obstacle else blank if isinstance(blank, Skip) else None:
        return f"skip     {entry.name}: {skip.reason}: {skip.detail}"
    assert volume
    notes = [f"{volume.kind.lower()} of {format_bytes(capacity(volume.size))}", volume.identity]
    if node := facts.snapshot.node.name:
        notes.insert(0, upstream_name(entry.name, node, entry.storage_class))
    verb, reason = "publish", eligibility.reason_to_hold_unknown_data(facts)
    read_whole = volume.kind == BLOCK and is_read_whole_when_new(facts)
    if facts.record:
        verb = "known"
        notes.append(f"the ledger has it as {facts.record.state.name}")
    elif facts.settings.wipes_unknown_data and not reason and (read_whole or not blank):
        verb = "wipe"
        notes.append(f"it {'may have' if blank else 'has'} data, and its class has unknownData: Wipe")
    elif blank and read_whole:
        notes.append("its ends are blank; it is offered once all of it has been read as zero, and held otherwise")
    elif blank:
        notes.append("blank")
    elif reason:
        verb = "hold"
        notes.append(messages.sentence(reason, facts))
    else:
        notes.append("it has data, which a claim would get; see unknownData")
    return f"{verb:8} {entry.name}: {', '.join(notes)}"
