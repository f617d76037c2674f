"""For `--check`: what would be built, and how the groups that exist stand. It changes nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from agent.config.model import Config
from agent.drives.selector import Selection
from agent.ledger.history import History
from agent.model.volume import Entry
from agent.pools import messages, new_groups, plan
from agent.pools.facts import NodeFacts, source_of
from agent.pools.new_groups import Obstacle
from agent.pools.observe import Observer
from agent.pools.record import Group
from common.runtime.clock import Clock


def preview(
    *,
    config: Config,
    history: History,
    entries: Sequence[Entry],
    selection: Selection,
    state_dir: Path,
    node_name: str,
    clock: Clock,
) -> Iterator[tuple[str, str]]:
    """Lines, each with its class."""
    observer, selection = Observer(clock, lambda: None, state_dir, node_name), replace(selection, slow=False)
    assert selection.host
    selection.host.slow = False
    while (node := observer.observe(config, history, (), entries, selection)).reading:
        clock.sleep(0.5)
    for facts in node.groups.values():
        if source := source_of(config, group := facts.group):
            told = messages.membership(group, None) if facts.complete else messages.lacks_a_member(facts)
            outdated = "; it is rebuilt once they are all free" if plan.is_outdated(node, group) else ""
            yield source[0], f"{', '.join(facts.drives.values()) or group.name}: {told}{outdated}"
    for group in node.unrecorded:
        node = _with(node, group := plan.adopted(node, group)[0])
        if source := source_of(config, group):
            yield source[0], f"{group.name}: would bring back {messages.volumes(group, len(group.slices))}"
    # What the node lacks has a line of its own, so that the layout shows in any case.
    yield from (
        (p.storage_class, messages.cannot_prepare(p.missing_support)) for p in node.candidates if p.missing_support
    )
    pools = [replace(pool, missing_support="") for pool in node.candidates]
    for proposal in new_groups.proposals(replace(node, unrecorded=(), candidates=pools)):
        if proposal.obstacle not in (None, Obstacle.SETTLING):
            yield proposal.pool.storage_class, messages.waiting(proposal)
            continue
        node = _with(node, group := new_groups.new_group(node, proposal, proposal.drives[0].node))
        drives = ", ".join(drive.node for drive in proposal.drives)
        yield proposal.pool.storage_class, f"{drives}: would make {messages.volumes(group, proposal.cut.count)}"


def _with(node: NodeFacts, group: Group) -> NodeFacts:
    return replace(node, history=replace(node.history, groups={**node.history.groups, group.name: group}))
