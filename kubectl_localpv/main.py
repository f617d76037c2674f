"""The command line."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from common.contract.volume import ClaimRef, State
from common.kube.api import Api
from common.kube.errors import ApiError
from common.kube.transport import Transport
from common.runtime import flags
from common.runtime.clock import Clock
from common.runtime.errors import UsageError
from kubectl_localpv import inventory, mend
from kubectl_localpv.explain.command import explain_claim, explain_volume
from kubectl_localpv.session import Kubectl, Session
from kubectl_localpv.statefulset import command as statefulset
from kubectl_localpv.terminal import Terminal

_KINDS = {
    **dict.fromkeys(("pv", "persistentvolume", "persistentvolumes"), explain_volume),
    **dict.fromkeys(("pvc", "persistentvolumeclaim", "persistentvolumeclaims"), explain_claim),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see {self.prog} --help")


def _name(text: str) -> str:
    if not flags.is_object_name(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a name; use lower-case letters, digits, '-' and '.'")
    return text


def _volume(text: str) -> str:
    kind, _, name = text.partition("/")
    return _name(name if _KINDS.get(kind) is explain_volume else text)


def _claim(text: str) -> ClaimRef:
    namespace, slash, name = text.partition("/")
    if not slash:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAMESPACE/NAME")
    return ClaimRef(_name(namespace), _name(name))


def _commas(text: str) -> list[str]:
    return text.split(",")


def _states(text: str) -> list[str]:
    if not set(states := _commas(text.lower())) <= set(State):
        raise argparse.ArgumentTypeError(f"{text!r} is not among {', '.join(State)}")
    return states


def _command(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Adds the flags that may stand anywhere. They have no defaults, which would hide those given further left."""
    parser.allow_abbrev = False
    group = parser.add_argument_group("cluster", argument_default=argparse.SUPPRESS)
    group.add_argument("--kubeconfig", metavar="FILE", help="otherwise $KUBECONFIG, or ~/.kube/config")
    group.add_argument("--context", metavar="NAME", help="otherwise the current one")
    group.add_argument("-n", "--namespace", type=_name, metavar="NAME", help="of the claim or StatefulSet")
    group.add_argument("--request-timeout", type=flags.period, metavar="DURATION", help="for one request (default 30s)")
    return parser


def _parser() -> argparse.ArgumentParser:
    root = _command(_Parser(prog="kubectl localpv", description="See and mend local PersistentVolumes."))
    root.add_argument("--version", action="version", version=f"kubectl-localpv {flags.version()}")
    commands = root.add_subparsers(title="commands", dest="command", metavar="COMMAND", required=True)

    def add(name: str, purpose: str) -> argparse.ArgumentParser:
        return _command(commands.add_parser(name, help=purpose, description=purpose))

    listing = add("list", "show each volume with its node, class, size, state, claim and health")
    capacity = add("capacity", "show free and used space by class and node")
    for parser in listing, capacity:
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

    explain = add("explain", "say why a volume or claim is stuck, and what mends it")
    explain.add_argument("subject", nargs="+", metavar="pv/NAME|pvc/NAME")
    for parser in listing, capacity, explain:
        parser.add_argument("-o", "--output", choices=("wide", "json", "yaml"), default="", help="the output's form")

    release = add("release", "free a held or retained volume")
    release.add_argument("volume", type=_volume, metavar="PV")
    way = release.add_mutually_exclusive_group(required=True)
    way.add_argument("--wipe", action="store_true", help="destroy its data, and offer it empty")
    way.add_argument("--keep-data", action="store_true", help="offer it with its data")
    release.add_argument("--claim", type=_claim, metavar="NS/NAME", help="with --keep-data: to this claim only")

    approve = add("approve-cleanup", "let the paused cleanup controller delete the claims of Nodes that are gone")
    approve.add_argument("nodes", nargs="+", type=_name, metavar="NODE")

    sets = add("statefulset", "change a StatefulSet's volumeClaimTemplates")
    actions = sets.add_subparsers(title="commands", dest="action", metavar="COMMAND", required=True)
    purpose = "apply a manifest even if its volumeClaimTemplates differ; run it again to finish an interrupted change"
    change = _command(actions.add_parser("apply", help=purpose, description=purpose))
    change.add_argument("-f", "--filename", required=True, metavar="FILE", help="YAML or JSON; - for standard input")
    change.add_argument(
        "--dry-run", nargs="?", const="server", default="none", choices=("server", "none"), help="check, change nothing"
    )
    change.add_argument("--force", action="store_true", help="go ahead although an operator manages the set")
    change.add_argument(
        "--timeout",
        type=flags.duration,
        default="10m",
        metavar="DURATION",
        help="the longest wait for one step or pod; 0s for no limit (default 10m)",
    )
    for parser in release, approve, change:
        parser.add_argument("-y", "--yes", action="store_true", help="do not ask")
    return root


def _connect(options: argparse.Namespace, terminal: Terminal) -> Session:
    clock = Clock()
    transport = Transport(f"kubectl-localpv/{flags.version()}", clock, options.kubeconfig, options.context)
    chosen = [f"--{name}={value}" for name in ("kubeconfig", "context") if (value := getattr(options, name))]
    api = Api(transport, clock, timeout=options.request_timeout)
    return Session(api, options.namespace or transport.namespace, terminal, Kubectl(tuple(chosen)), options.yes)


def _dispatch(arguments: Sequence[str], terminal: Terminal) -> None:
    defaults = argparse.Namespace(kubeconfig="", context="", namespace="", request_timeout=30.0, yes=False, state=[])
    options = _parser().parse_args(arguments or ["--help"], defaults)
    match options.command:
        case "list" | "capacity":
            claims_in = options.namespace if options.command == "list" else ""
            wanted = inventory.Filter(options.nodes, options.classes, options.state, claims_in)
            show = inventory.show_volumes if options.command == "list" else inventory.show_capacity
            show(_connect(options, terminal), wanted, options.output, not options.no_headers)
        case "explain":
            kind, _, name = "/".join(options.subject).partition("/")
            if kind.lower() not in _KINDS or not flags.is_object_name(name):
                raise UsageError(f"cannot explain {' '.join(options.subject)!r}; give one pv/NAME or pvc/NAME")
            _KINDS[kind.lower()](_connect(options, terminal), name, options.output)
        case "release" if options.wipe:
            if options.claim:
                raise UsageError("--claim needs --keep-data: a wipe replaces the PV, so no reservation would last")
            mend.wipe(_connect(options, terminal), options.volume)
        case "release":
            mend.hand_on(_connect(options, terminal), options.volume, options.claim)
        case "approve-cleanup":
            mend.approve_cleanup(_connect(options, terminal), options.nodes)
        case "statefulset":
            dry_run = options.dry_run != "none"
            wishes = statefulset.Options(options.filename, options.namespace, dry_run, options.force, options.timeout)
            statefulset.apply(_connect(options, terminal), wishes)


def run(arguments: Sequence[str], terminal: Terminal) -> int:
    """The exit status."""
    try:
        _dispatch(arguments, terminal)
    except (UsageError, ApiError) as error:
        terminal.warn(f"error: {error}")
        return 1
    except KeyboardInterrupt:
        terminal.warn("interrupted; running the same command again finishes what was begun")
        return 128 + signal.SIGINT
    return 0


def main() -> int:
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        status = run(sys.argv[1:], Terminal(sys.stdin, sys.stdout, sys.stderr))
        sys.stdout.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python reports it again as it exits
        return 128 + signal.SIGPIPE
    return status
