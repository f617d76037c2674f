"""The command line."""

import argparse
from collections.abc import Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import NoReturn

from common.contract.drive import DRIVES
from common.contract.volume import ClaimRef, State
from common.runtime import flags
from common.runtime.errors import UsageError
from common.runtime.units import parse_bytes
from kubectl_localpv.model.subject import Kind, Subject

_KINDS = {
    **dict.fromkeys(("pv", "persistentvolume", "persistentvolumes"), Kind.VOLUME),
    **dict.fromkeys(("pvc", "persistentvolumeclaim", "persistentvolumeclaims"), Kind.CLAIM),
    **dict.fromkeys(("po", "pod", "pods"), Kind.POD),
    **dict.fromkeys(("sts", "statefulset", "statefulsets", "statefulset.apps", "statefulsets.apps"), Kind.SET),
    **dict.fromkeys(("no", "node", "nodes"), Kind.NODE),
    **dict.fromkeys(("drive", "drives", "localdrive", "localdrives"), Kind.DRIVE),
    DRIVES.kind.lower() + "." + DRIVES.group: Kind.DRIVE,  # `kubectl get -o name` prints this.
}
_TARGETS = (Kind.DRIVE, Kind.VOLUME, Kind.NODE)
_DRY_RUNS = ("server", "none")


def subjects(words: Sequence[str]) -> list[Subject]:
    """As in kubectl, each word is KIND/NAME, or the first is the kind of all the others. A bare name works too."""
    found = []
    for word in _with_kinds(words):
        kind, slash, name = word.rpartition("/")
        if (slash and kind.lower() not in _KINDS) or not flags.is_object_name(name):
            raise UsageError(f"cannot explain {word!r}; give a name, or {'|'.join(Kind)}/NAME")
        found.append(Subject(_KINDS.get(kind.lower()), name))
    return found


def targets(words: Sequence[str]) -> list[Subject]:
    """The kind is required, so that a name is never taken for that of a whole node."""
    found = []
    for word in _with_kinds(words):
        kind, _, name = word.partition("/")
        if _KINDS.get(kind.lower()) not in _TARGETS or not flags.is_object_name(name):
            raise UsageError(f"{word!r} is not drive/NAME, pv/NAME or node/NAME; see kubectl localpv drives")
        found.append(Subject(_KINDS[kind.lower()], name))
    return found


def of_kinds(words: Sequence[str], *kinds: Kind) -> list[Subject]:
    """The subjects of `restore` or `move`. A bare name is a claim's."""
    found = []
    for word in _with_kinds(words):
        prefix, slash, name = word.rpartition("/")
        kind = _KINDS.get(prefix.lower()) if slash else Kind.CLAIM
        if kind not in kinds or not flags.is_object_name(name):
            raise UsageError(
                f"{word!r} is not {' or '.join(f'{each}/NAME' for each in kinds)}; give a namespace with -n"
            )
        found.append(Subject(kind, name))
    return found


def _with_kinds(words: Sequence[str]) -> Sequence[str]:
    return [f"{words[0]}/{word}" for word in words[1:]] if len(words) > 1 and words[0].lower() in _KINDS else words


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    defaults = argparse.Namespace(
        kubeconfig="", context="", namespace="", as_user="", as_uid="", request_timeout=30.0, yes=False
    )
    # A bare --dry-run would otherwise take the target that follows it for its value.
    pairs = zip_longest(arguments, arguments[1:])
    arguments = [f"{word}=server" if word == "--dry-run" and after not in _DRY_RUNS else word for word, after in pairs]
    options = _parser().parse_args(arguments or ["--help"], defaults)
    # A subcommand's value replaces the one from further left, so the groups are gathered from the whole line.
    groups = _Parser(add_help=False, allow_abbrev=False)
    groups.add_argument("--as-group", action="append", default=[])
    options.as_groups = groups.parse_known_args(arguments)[0].as_group
    return options


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see {self.prog} --help")


def _name(text: str) -> str:
    if not flags.is_object_name(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a name; use lower-case letters, digits, '-' and '.'")
    return text


def _volume(text: str) -> str:
    kind, _, name = text.partition("/")
    return _name(name if _KINDS.get(kind) is Kind.VOLUME else text)


def _claim_name(text: str) -> str:
    kind, slash, name = text.rpartition("/")
    if slash and _KINDS.get(kind.lower()) is not Kind.CLAIM:
        raise argparse.ArgumentTypeError(f"{text!r} is not pvc/NAME; give the namespace with -n")
    return _name(name)


def _claim(text: str) -> ClaimRef:
    namespace, slash, name = text.partition("/")
    if not slash:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAMESPACE/NAME")
    return ClaimRef(_name(namespace), _name(name))


def _size(text: str) -> int:
    with suppress(ValueError):
        if 0 < (count := parse_bytes(text)) < 1 << 63:
            return count
    raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 100Gi")


def _user(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a numeric user ID")
    return int(text)


def _commas(text: str) -> list[str]:
    return text.split(",")


def _states(text: str) -> list[str]:
    if not set(states := _commas(text.lower())) <= set(State):
        raise argparse.ArgumentTypeError(f"{text!r} is not among {', '.join(State)}")
    return states


def _command(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Adds the flags that may stand anywhere. A default here would hide a value that was given further left."""
    parser.allow_abbrev = False
    group = parser.add_argument_group("cluster", argument_default=argparse.SUPPRESS)
    group.add_argument("--kubeconfig", metavar="FILE", help="otherwise $KUBECONFIG, or ~/.kube/config")
    group.add_argument("--context", metavar="NAME", help="otherwise the current one")
    group.add_argument("--as", dest="as_user", metavar="USER", help="act as this user")
    group.add_argument("--as-group", metavar="GROUP", help="and as a member of this group (repeatable)")
    group.add_argument("--as-uid", metavar="UID", help="and with this UID")
    group.add_argument("-n", "--namespace", type=_name, metavar="NAME", help="of the claim, pod or StatefulSet")
    group.add_argument("--request-timeout", type=flags.period, metavar="DURATION", help="for one request (default 30s)")
    return parser


def _parser() -> argparse.ArgumentParser:
    root = _command(_Parser(prog="kubectl localpv", description="Show, explain and free local PersistentVolumes."))
    root.add_argument("--version", action="version", version=f"kubectl-localpv {flags.version()}")
    commands = root.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)

    def add(name: str, purpose: str) -> argparse.ArgumentParser:
        return _command(commands.add_parser(name, help=purpose, description=purpose))

    status = add("status", "show the whole installation, and all that needs a person; exit with 1 if anything does")
    status.add_argument(
        "--ignore", type=_commas, action="extend", default=[], metavar="CAUSE,...", help="leave out these"
    )
    report = add("report", "write what a bug report needs into one file, with no key, token or tenant's data")
    report.add_argument(
        "-f", "--filename", default="", metavar="FILE", help="- for standard output; otherwise a new name"
    )
    report.add_argument(
        "--node", dest="nodes", type=_commas, action="extend", default=[], metavar="NAME,...", help="take their logs"
    )

    listing = add("list", "show each volume with its node, class, size, state, claim and health")
    capacity = add("capacity", "show free and allocated space by class and node")
    drives = add("drives", "show each drive with its node, size, state and health, or why it is not used")
    for parser in listing, capacity, drives:
        for flag, into in ("--node", "nodes"), ("--class", "classes"):
            parser.add_argument(
                flag,
                dest=into,
                type=_commas,
                action="extend",
                default=[],
                metavar="NAME,...",
                help=f"only these {into}",
            )
        parser.add_argument("--no-headers", action="store_true", help="leave out the table's first line")
    listing.add_argument("--state", type=_states, action="extend", default=[], help=f"only these: {','.join(State)}")
    listing.add_argument("-A", "--all-namespaces", action="store_true", help="ignore -n; this is the default")

    explain = add("explain", "say why a volume, claim, pod, StatefulSet, node or drive is stuck, and how to free it")
    explain.add_argument("subject", nargs="+", metavar="[KIND/]NAME", help=f"the kinds are {', '.join(Kind)}")
    for parser in status, listing, capacity, drives, explain:
        parser.add_argument("-o", "--output", choices=("wide", "json", "yaml"), default="", help="the output's form")

    release = add("release", "free held, retained or released volumes")
    release.add_argument("volumes", nargs="+", type=_volume, metavar="PV")
    way = release.add_mutually_exclusive_group(required=True)
    way.add_argument("--wipe", action="store_true", help="destroy their data now, and offer them empty")
    way.add_argument("--keep-data", action="store_true", help="offer them with their data")
    release.add_argument("--claim", type=_claim, metavar="NS/NAME", help="with --keep-data: to this claim only")

    restore = add("restore", "bring deleted claims back, bound to their data")
    restore.add_argument("subjects", nargs="*", metavar="pvc/NAME|pv/NAME")
    restore.add_argument("--all", action="store_true", help="every deleted claim of the namespace")
    restore.add_argument("--partial", action="store_true", help="even if another claim of the pod cannot be restored")

    move = add("move", "copy a claim's data to another drive, node or class, and bring its workload back there")
    move.add_argument("target", nargs="+", metavar="TARGET", help="pvc/NAME, or node/NAME or drive/NAME for its claims")
    move.add_argument("--to-node", type=_name, metavar="NODE", help="otherwise one that has room")
    move.add_argument("--class", dest="storage_class", type=_name, metavar="CLASS", help="otherwise the claim's own")
    move.add_argument("--size", type=_size, default=0, help="of the destination; otherwise that of the source")
    move.add_argument("--keep-source", action="store_true", help="retain the source, whatever its reclaim policy is")
    ending = move.add_mutually_exclusive_group()
    ending.add_argument("--abort", action="store_true", help="undo a move that was interrupted")
    ending.add_argument("--use-copy", action="store_true", help="end a move whose source died, with what was copied")
    move.add_argument("--force", action="store_true", help="even if another replica is down, or an operator owns it")
    move.add_argument("--image", default="", help="for the pods that copy; otherwise the agent's")
    move.add_argument("--run-as", type=_user, metavar="UID", help="copy as this user; otherwise root, where allowed")

    approve = add("approve-cleanup", "let the paused cleanup controller delete the claims of Nodes that are gone")
    approve.add_argument("nodes", nargs="+", type=_name, metavar="NODE")

    replace = add("replace", "give up a claim whose drive is dead, so that its pod starts again on an empty volume")
    replace.add_argument("claim", type=_claim_name, metavar="pvc/NAME")
    replace.add_argument(
        "--force", action="store_true", help="even if the volume is healthy or another replica is down"
    )

    cordon = add("cordon", "stop offering the volumes of drives; those that are bound stay")
    uncordon = add("uncordon", "put cordoned or retired drives back in service")
    retire = add("retire", "cordon drives, which are retired once no claim or kept data is left on them")
    retire.add_argument("--erase", action="store_true", help="then erase all of each, and read it back")
    retire.add_argument("--wait", action="store_true", help="return only when all that is done")
    forget = add("forget", "drop missing or retired drives from the inventory")
    for parser in cordon, uncordon, retire, forget:
        parser.add_argument("targets", nargs="+", metavar="TARGET", help="drive/NAME, pv/NAME or node/NAME")

    sets = add("statefulset", "change a StatefulSet's volumeClaimTemplates")
    actions = sets.add_subparsers(title="commands", dest="action", metavar="COMMAND", required=True)
    purpose = "apply a manifest even if its volumeClaimTemplates differ; run it again to finish an interrupted change"
    change = _command(actions.add_parser("apply", help=purpose, description=purpose))
    change.add_argument("-f", "--filename", required=True, metavar="FILE", help="YAML or JSON; - for standard input")
    for parser in change, move:
        purpose = "check, change nothing"
        parser.add_argument("--dry-run", nargs="?", const="server", default="none", choices=_DRY_RUNS, help=purpose)
    change.add_argument("--force", action="store_true", help="go ahead although an operator manages the set")
    for parser, default, wait in (
        (change, "10m", "for one step or pod"),
        (replace, "10m", "for the old claim and PV"),
        (restore, "10m", "for one step or pod"),
        (move, "10m", "for one step, apart from the copying"),
        (retire, "0s", "with --wait"),
    ):
        purpose = f"the longest wait {wait}; 0s for no limit (default {default})"
        parser.add_argument("--timeout", type=flags.duration, default=default, metavar="DURATION", help=purpose)
    for parser in release, restore, move, approve, replace, change, cordon, uncordon, retire, forget:
        parser.add_argument("-y", "--yes", action="store_true", help="do not ask")
    return root
