"""`status`: the whole installation on one screen, with everything that needs a person."""

from collections import Counter
from collections.abc import Collection, Sequence

from common.kube.documents import Json
from kubectl_localpv.classify.capacity import by_class, find_pools
from kubectl_localpv.classify.installation import Problem, problems
from kubectl_localpv.classify.inventory import Filter, select
from kubectl_localpv.commands.capacity import totals_item
from kubectl_localpv.model.holder import Holder
from kubectl_localpv.model.installation import Installation, Workload
from kubectl_localpv.observe.installation import read_installation
from kubectl_localpv.session import Session
from kubectl_localpv.terminal import DOCUMENT_FORMS, Terminal
from kubectl_localpv.text import Kubectl, listing, size

_SIZES = {"TOTAL": "totalBytes", "ALLOCATED": "usedBytes", "FREE": "freeBytes", "UNAVAILABLE": "unavailableBytes"}


def show_status(session: Session, form: str, ignored: Collection[str]) -> bool:
    """Returns whether nothing needs a person."""
    status, found = summarize(read_installation(session.api), session.kubectl, ignored)
    if form in DOCUMENT_FORMS:
        session.terminal.document(status, form)
    else:
        _show(session.terminal, status, found, all_of_them=form == "wide")
    return not found


def summarize(seen: Installation, kubectl: Kubectl, ignored: Collection[str] = ()) -> tuple[Json, list[Problem]]:
    """The document that `-o json` prints, and its problems."""
    nodes = seen.storage.nodes
    rows = select(seen.storage.volumes.values(), nodes, Filter())
    found = [problem for problem in problems(seen, rows, kubectl) if problem.finding.cause not in ignored]
    found_pools = find_pools(nodes, rows, Filter())
    pools = {name: found_pools.get(name, {}) for name in (*seen.local_classes, *found_pools)}
    status = {
        "ok": None if seen.gaps and not found else not found,
        "agents": _programs(seen.daemon_sets, seen.agents),
        "controllers": _programs(seen.deployments, seen.controllers),
        "classes": [{"storageClass": name} | totals_item(totals) for name, totals in by_class(rows, pools)],
        "problems": [{"subject": problem.subject} | problem.finding.encode() for problem in found],
        "notChecked": list(seen.gaps),
    }
    return status, found


def _programs(workloads: Sequence[Workload] | None, holders: Sequence[Holder] | None) -> Json:
    versions = Counter(each.report.version if each.report else "unknown" for each in holders or () if each.live)
    pods = [{"namespace": w.namespace, "name": w.name, "wanted": w.wanted, "ready": w.ready} for w in workloads or ()]
    return {
        "workloads": None if workloads is None else pods,
        "liveByVersion": None if holders is None else dict(sorted(versions.items())),
    }


def _show(terminal: Terminal, status: Json, found: Sequence[Problem], all_of_them: bool) -> None:
    terminal.say(f"Agents:      {_describe(status['agents'])}")
    terminal.say(f"Controller:  {_describe(status['controllers'], 'not installed; only cleanup and onDemand need it')}")
    terminal.say()
    lines = [
        [each["storageClass"], str(each["volumes"]), *(size(each[key]) for key in _SIZES.values())]
        for each in status["classes"]
    ]
    terminal.table("local volumes", ["CLASS", "VOLUMES", *_SIZES], lines, with_header=True)
    groups: dict[object, list[Problem]] = {}
    for problem in found:
        groups.setdefault(problem if all_of_them else problem.finding.cause, []).append(problem)
    for first, *others in groups.values():
        terminal.say()
        message, *ways = first.finding.lines()
        is_named = first.subject.partition("/")[2] in message
        terminal.say(message if is_named else f"{message} ({first.subject})")
        for line in ways:
            terminal.say(line)
        if others:
            subjects = listing(list(dict.fromkeys(filter(None, (each.subject for each in others)))), 3)
            terminal.say(f"  And {len(others):,} more like it, which -o wide shows{subjects and ': '}{subjects}")
    terminal.say()
    for gap in status["notChecked"]:
        terminal.say(f"Not checked: {gap}")
    if found:
        terminal.say(f"{len(found):,} {'problem needs' if len(found) == 1 else 'problems need'} a person.")
    else:
        terminal.say("Nothing that was checked needs a person." if status["notChecked"] else "Nothing needs a person.")


def _describe(programs: Json, if_absent: str = "not installed") -> str:
    workloads, versions = programs["workloads"], programs["liveByVersion"]
    if workloads == [] and versions == {}:
        return if_absent
    live = ", ".join(f"{count:,} live at version {version}" for version, count in (versions or {}).items())
    pods = (
        f"{each['namespace']}/{each['name']} has {each['ready']} of {each['wanted']} pods ready"
        for each in workloads or ()
    )
    return "; ".join(["not checked" if versions is None else live or "none is live", *pods])
