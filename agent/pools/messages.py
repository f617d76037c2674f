"""Where the state of groups becomes sentences, for verdicts, Events and `--check`. No decision reads them."""

from collections.abc import Collection

from agent.config.model import MOST_SLICES
from agent.model.volume import capacity
from agent.operations import percent
from agent.pools.facts import GroupFacts, MemberFacts, Presence
from agent.pools.new_groups import Obstacle, Proposal
from agent.pools.plan import Action
from agent.pools.record import Group, Stage
from common.runtime.units import format_bytes

CANNOT = {
    Action.ACTIVATE: "cannot be activated",
    Action.CHECK_KEYS: "cannot have its keys checked",
    Action.RECOVER: "was left half built, and cannot be undone",
    Action.GIVE_UP: "is not taken down",
    Action.REMOVE: "cannot be taken down",
}
_PRESENCES = {
    Presence.ABSENT: "is not attached",
    Presence.BLANK: "is blank",
    Presence.TORN: "has lost its label",
    Presence.OVERWRITTEN: "has something else on it",
    Presence.CLONED: "has a clone on this node",
    Presence.UNREADABLE: "cannot be read",
    Presence.SLOW: "is slow to answer",
}


def volumes(group: Group, count: int) -> str:
    kind = "encrypted volume" if group.layout.encrypt else "volume"
    striped = f", striped over {len(group.members)} drives" if len(group.members) > 1 else ""
    if group.layout.on_demand:
        return f"a pool of {format_bytes(capacity(group.size_of(group.rows)))} for {kind}s on demand{striped}"
    links = [volume.link for volume in group.slices] or [f"{group.stem}-{number}" for number in range(count)]
    paths = f"{group.host_dir}/{links[0]}" + (f" to {links[-1]}" if count > 1 else "")
    return f"{count} {kind}{'s' * (count > 1)} of {format_bytes(capacity(group.slice_size))}{striped}, at {paths}"


def waiting(proposal: Proposal) -> str:
    prepare, found = proposal.pool.settings.prepare, proposal.cut
    assert prepare
    nodes = ", ".join(drive.node for drive in proposal.drives)
    match proposal.obstacle:
        case Obstacle.NO_SUPPORT:
            return cannot_prepare(proposal.pool.missing_support)
        case Obstacle.SURVIVORS:
            rest = ", ".join(drive.node for drive in proposal.awaited)
            way_out = "see Lost drives in docs/prepare.md, or detach those to go on without them"
            return f"{nodes} will be striped with what is left of a broken stripe, and waits for {rest}; {way_out}"
        case Obstacle.TOO_SMALL_TO_FORMAT:
            settings = proposal.pool.settings
            least = f"mkfs.{settings.fs_type} needs {format_bytes(settings.smallest_device)}"
            way_out = "make fewer and larger slices, or use another fsType"
            return f"{nodes} would give slices of {format_bytes(found.size)}, and {least}; {way_out}"
        case Obstacle.TOO_FEW:
            return f"the stripe has {len(proposal.drives)} of its minDrives of {prepare.min_drives}: {nodes}"
        case Obstacle.DOES_NOT_FIT if prepare.on_demand:
            return f"there is no room for a volume on {nodes}; give the deviceSelector a minSize"
        case Obstacle.DOES_NOT_FIT if found.count > MOST_SLICES:
            return f"{nodes} would give {found.count} slices, and the most is {MOST_SLICES}; raise sliceSize"
        case Obstacle.DOES_NOT_FIT:
            return (
                f"there is no room on {nodes} for such slices; lower {'sliceSize' if prepare.slice_size else 'slices'}"
            )
    return "it waits until the other drives have been looked at"


def cannot_prepare(missing: str) -> str:
    return f"its drives cannot be prepared: {missing}"


def lacks_a_member(facts: GroupFacts) -> str:
    lacking = " and ".join(_lacking(each) for each in facts.members if each.presence is not Presence.LABELLED)
    return f"the volume group {facts.group.name} is left alone, since {lacking}"


def _lacking(facts: MemberFacts) -> str:
    name = facts.device.node if facts.device else next(iter(facts.member.marks), f"with the label {facts.member.label}")
    return f"its drive {name} {_PRESENCES[facts.presence]}"


def membership(group: Group, share_done: float | None) -> str:
    match group.stage:
        case Stage.BUILDING:
            done = "" if share_done is None else f", {percent(share_done)}% done"
            return f"it is being prepared as the volume group {group.name}{done}"
        case Stage.REMOVING:
            return f"its volume group {group.name} is being taken down"
    return f"it is in the volume group {group.name}, which has {volumes(group, len(group.slices))}"


def without_a_folder(group: Group) -> str:
    problem = f"the volume group {group.name} is not served, since no class has its folder {group.host_dir}"
    return f"{problem}; put that back, or give a class a deviceSelector that takes its drives"


def outdated(drives: Collection[str], in_use: Collection[str], setting: str) -> str:
    return f"{setting} has changed, and applies to {', '.join(drives)} once these are free: {', '.join(in_use)}"
