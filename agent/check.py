"""`--check`: what the agent would make of this config on this node. It needs no cluster and changes nothing."""

import sys
from pathlib import Path

from agent.config.load import load, read_folder
from agent.config.model import Config
from agent.drives.selector import Selector, Taken
from agent.host.scan import Scan, Scanner
from agent.ledger.file import Ledger, LedgerError
from agent.ledger.history import History
from agent.model.pvs import upstream_name
from agent.model.volume import BLOCK, Skip, capacity
from agent.volumes import eligibility, messages
from agent.volumes.contents import may_hide_a_missing_volume
from agent.volumes.facts import Snapshot, VolumeFacts
from agent.volumes.pairing import identified, pair
from common.contract.objects import Node
from common.runtime.clock import Clock
from common.runtime.logs import printable
from common.runtime.units import format_bytes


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
    scan = _settled_scan(scanner, config, clock)
    blank = scanner.blank(dict(enumerate(scan.entries)))
    snapshot = Snapshot(
        node=Node(name=node_name, labels={}),
        config=config,
        history=history,
        lost_ledger=lost_ledger,
        entries=identified(scan.entries, history, ()),
    )
    volumes = sorted(pair(snapshot), key=lambda facts: facts.path)
    selection = Selector(clock, lambda: None, patient=False).select(
        config.classes, Taken.of(history, scan.entries, (), config, lost_ledger)
    )
    layouts: list[tuple[str, str]] = []
    if selection.pools or history.groups:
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


def _settled_scan(scanner: Scanner, config: Config, clock: Clock) -> Scan:
    while True:
        scan = scanner.scan(config.classes, afresh=False)
        if not scan.unlisted_folders and not any(entry.pending for entry in scan.entries):
            return scan
        clock.sleep(0.5)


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
    read_whole = volume.kind == BLOCK and (facts.settings.reads_new_devices_whole or may_hide_a_missing_volume(facts))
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
