"""`--check`: what the agent would make of this config on this node. It needs no cluster and changes nothing."""

from pathlib import Path

from agent.config.load import load, read_folder
from agent.config.model import Config
from agent.host.disk import Skip
from agent.host.scan import Scan, Scanner
from agent.ledger import Ledger, LedgerError
from agent.plan import manifest
from agent.plan.decide import doubt, obstacle
from agent.plan.naming import upstream_name
from agent.plan.records import FORMAT, History
from agent.plan.slots import Slot, survey
from agent.plan.world import Node, World
from agent.selection.selector import Selector, Taken
from common.runtime.clock import Clock
from common.runtime.logs import printable
from common.runtime.units import format_bytes


def check(config_dir: Path, state_dir: Path, node_name: str, clock: Clock) -> int:
    loaded = load(read_folder(config_dir))
    config = loaded.config
    try:
        history = Ledger(state_dir, clock).read()
    except (OSError, ValueError, LedgerError):
        history = History(FORMAT)
    scanner = Scanner(clock, 0, lambda: None)
    scan = _settled_scan(scanner, config, clock)
    blank = scanner.blank(scan.entries)
    world = World(Node(node_name, "", {}), config, {}, scan.entries, (), history)
    slots = sorted(survey(world, (), history.disks), key=lambda slot: slot.path)
    selection = Selector(clock, lambda: None, patient=False).select(config.classes, Taken.of(history, scan.entries, ()))

    lines = [f"warning: {warning}" for warning in loaded.warnings]
    for name, settings in sorted(config.classes.items()):
        lines.append(f"class {name}: {settings.volume_mode} volumes in {settings.host_dir}")
        own = [slot for slot in slots if slot.entry and slot.entry.storage_class == name]
        lines += [f"  {_describe(slot, blank.get(slot.path))}" for slot in own] or ["  no entries"]
        lines += [
            f"  device   {v.device}: {v.verdict}: {v.detail}" for v in selection.verdicts if v.storage_class == name
        ]
    lines += [] if config.classes else ["no class is configured"]
    lines += [f"warning: {notice}" for notice in scan.notices] + [f"error: {problem}" for problem in scan.problems]
    print("\n".join(map(printable, lines)))
    return 1 if scan.problems else 0


def _settled_scan(scanner: Scanner, config: Config, clock: Clock) -> Scan:
    while True:
        scan = scanner.scan(config.classes, afresh=False)
        if not any(entry.pending for entry in scan.entries):
            return scan
        clock.sleep(0.5)


def _describe(slot: Slot, blank: bool | Skip | None) -> str:
    entry, disk = slot.entry, slot.disk
    assert entry
    if skip := obstacle(slot, entry) or (blank if isinstance(blank, Skip) else None):
        return f"skip     {entry.name}: {skip.reason}: {skip.detail}"
    assert disk
    facts = [f"{disk.kind.lower()} of {format_bytes(manifest.capacity(disk.size))}", disk.identity]
    if node := slot.world.node.name:
        facts.insert(0, upstream_name(entry.name, node, entry.storage_class))
    verb = "publish"
    if slot.record:
        verb = "known"
        facts.append(f"the ledger has it as {slot.record.state}")
    elif blank:
        facts.append("blank")
    elif why := doubt(slot):
        verb = "hold"
        facts.append(f"it has data, and {why}")
    else:
        facts.append("it has data, which a claim would get; see unknownData")
    return f"{verb:8} {entry.name}: {', '.join(facts)}"
