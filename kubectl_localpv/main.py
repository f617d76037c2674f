"""The entry point: connects to the cluster and runs one command."""

import argparse
import gc
import io
import os
import sys
from collections.abc import Sequence

from common.kube.api import Api
from common.kube.credentials import Impersonation
from common.kube.errors import ApiError
from common.kube.transport import Transport
from common.runtime import flags
from common.runtime.clock import Clock
from common.runtime.errors import UsageError
from kubectl_localpv.arguments import of_kinds, parse, subjects, targets
from kubectl_localpv.classify.inventory import Filter
from kubectl_localpv.commands import drive_requests, release
from kubectl_localpv.commands.approve_cleanup import approve_cleanup
from kubectl_localpv.commands.capacity import show_capacity
from kubectl_localpv.commands.explain import explain
from kubectl_localpv.commands.list_drives import show_drives
from kubectl_localpv.commands.list_volumes import show_volumes
from kubectl_localpv.commands.replace import replace_claim
from kubectl_localpv.commands.report import write_report
from kubectl_localpv.commands.restore import restore
from kubectl_localpv.commands.status import show_status
from kubectl_localpv.model.subject import Kind
from kubectl_localpv.move import command as move
from kubectl_localpv.move.plan import Wish
from kubectl_localpv.session import Session
from kubectl_localpv.statefulset import command as statefulset
from kubectl_localpv.terminal import Terminal
from kubectl_localpv.text import Kubectl

# A shell reports these for SIGINT and SIGPIPE. Windows has no SIGPIPE to compute them from.
_INTERRUPTED, _BROKEN_PIPE = 130, 141


def _connect(options: argparse.Namespace, terminal: Terminal) -> Session:
    clock = Clock()
    transport = Transport(
        f"kubectl-localpv/{flags.version()}",
        clock,
        options.kubeconfig,
        options.context,
        like_kubectl=True,
        impersonation=Impersonation(user=options.as_user, uid=options.as_uid, groups=tuple(options.as_groups)),
    )
    given = [("kubeconfig", options.kubeconfig), ("context", options.context), ("as", options.as_user)]
    given += [("as-uid", options.as_uid), *(("as-group", group) for group in options.as_groups)]
    chosen = [f"--{flag}={value}" for flag, value in given if value]
    api = Api(transport, clock, timeout=options.request_timeout)
    return Session(
        api=api,
        namespace=options.namespace or transport.namespace,
        terminal=terminal,
        kubectl=Kubectl(tuple(chosen)),
        assume_yes=options.yes,
    )


def _ask_of_drives(options: argparse.Namespace, terminal: Terminal) -> None:
    chosen = targets(options.targets)
    session = _connect(options, terminal)
    match options.command:
        case "cordon":
            drive_requests.cordon(session, chosen)
        case "uncordon":
            drive_requests.uncordon(session, chosen)
        case "retire":
            drive_requests.retire(session, chosen, options.erase, options.wait, options.timeout)
        case "forget":
            drive_requests.forget(session, chosen)


def _release(options: argparse.Namespace, terminal: Terminal) -> None:
    if not options.wipe:
        release.hand_over(_connect(options, terminal), options.volumes, options.claim)
    elif options.claim:
        raise UsageError("--claim needs --keep-data: a wipe replaces the PV, so no reservation would last")
    else:
        release.wipe(_connect(options, terminal), options.volumes)


def _restore(options: argparse.Namespace, terminal: Terminal) -> None:
    if options.all == bool(options.subjects):
        raise UsageError("give either pvc/NAME or pv/NAME, or --all with -n; see kubectl localpv restore --help")
    chosen = of_kinds(options.subjects, Kind.CLAIM, Kind.VOLUME)
    restore(_connect(options, terminal), chosen, options.timeout, options.partial)


def _move(options: argparse.Namespace, terminal: Terminal) -> None:
    target, *others = of_kinds(options.target, Kind.CLAIM, Kind.NODE, Kind.DRIVE)
    if others:
        raise UsageError("give one claim, node or drive; see kubectl localpv move --help")
    request = move.Options(
        wish=Wish(node=options.to_node or "", storage_class=options.storage_class or "", size=options.size),
        keep_source=options.keep_source,
        abort=options.abort,
        use_copy=options.use_copy,
        dry_run=options.dry_run != "none",
        force=options.force,
        image=options.image,
        run_as=options.run_as,
        timeout=options.timeout,
    )
    move.move(_connect(options, terminal), target, request)


def _dispatch(options: argparse.Namespace, terminal: Terminal) -> None:
    match options.command:
        case "report":
            write_report(_connect(options, terminal), options.filename, options.nodes)
        case "list":
            namespace = "" if options.all_namespaces else options.namespace
            wanted = Filter(
                nodes=options.nodes, classes=options.classes, states=options.state, claim_namespace=namespace
            )
            show_volumes(_connect(options, terminal), wanted, options.output, not options.no_headers)
        case "capacity":
            wanted = Filter(nodes=options.nodes, classes=options.classes)
            show_capacity(_connect(options, terminal), wanted, options.output, not options.no_headers)
        case "drives":
            session = _connect(options, terminal)
            show_drives(session, options.nodes, options.classes, options.output, not options.no_headers)
        case "cordon" | "uncordon" | "retire" | "forget":
            _ask_of_drives(options, terminal)
        case "explain":
            asked = subjects(options.subject)
            explain(_connect(options, terminal), asked, options.output)
        case "release":
            _release(options, terminal)
        case "restore":
            _restore(options, terminal)
        case "move":
            _move(options, terminal)
        case "approve-cleanup":
            approve_cleanup(_connect(options, terminal), options.nodes)
        case "replace":
            replace_claim(_connect(options, terminal), options.claim, options.force, options.timeout)
        case "statefulset":
            dry_run = options.dry_run != "none"
            request = statefulset.Options(
                filename=options.filename,
                namespace=options.namespace,
                dry_run=dry_run,
                force=options.force,
                timeout=options.timeout,
            )
            statefulset.apply(_connect(options, terminal), request)


def run(arguments: Sequence[str], terminal: Terminal) -> int:
    """Returns the exit status."""
    try:
        options = parse(arguments)
        if options.command == "status":
            return 0 if show_status(_connect(options, terminal), options.output, options.ignore) else 1
        _dispatch(options, terminal)
    except (UsageError, ApiError) as error:
        terminal.warn(f"error: {error}")
        return 1
    except KeyboardInterrupt:
        terminal.warn("interrupted; running the same command again finishes what was begun")
        return _INTERRUPTED
    return 0


def main() -> int:
    gc.set_threshold(10_000_000)  # The collector would otherwise take a third of the time of decoding a long list.
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        status = run(sys.argv[1:], Terminal(sys.stdin, sys.stdout, sys.stderr))
        sys.stdout.flush()
    except BrokenPipeError:
        # Without this, Python would report the broken pipe again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    return status
