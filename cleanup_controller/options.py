"""The controller's flags."""

import argparse
import re
from collections.abc import Sequence

from common.runtime import flags

PROGRAM = "local-volume-node-cleanup"
_LABEL_NAME = re.compile(r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?")


def is_label_value(text: str) -> bool:
    return not text or _LABEL_NAME.fullmatch(text) is not None


def parser() -> flags.Flags:
    summary = "Deletes the claims and local PVs of Nodes that are gone, and routes claims for volumes on demand."
    known = flags.Flags(PROGRAM, summary)
    for name, kind, purpose in (
        ("storageclass-names", _class_names, "the StorageClasses to clean up; with none, nothing is deleted"),
        ("on-demand-classes", _class_names, "the StorageClasses whose volumes the agents make on demand"),
        ("node-identity-labels", _label_keys, "Node labels that name one machine, as the hostname label does"),
    ):
        known.add_argument(
            f"--{name}", type=kind, action="extend", default=[], metavar="A,B", help=f"{purpose} (repeatable)"
        )
    known.add("pvc-deletion-delay", flags.duration, "60s", "how long a Node must be gone before anything is deleted")
    known.add("replace-dead-after", flags.duration, "0s", "replace a claim whose drive is dead this long; 0s for never")
    known.add("max-missing-fraction", _fraction, "0.5", "pause when a larger share of nodes is missing; 1 never pauses")
    known.add("dry-run", flags.boolean, "false", "report what would be deleted, and delete nothing")
    known.add("delete-stuck-pods", flags.boolean, "false", "delete unscheduled pods that refer to a deleted claim")
    known.add(
        "agent-timeout",
        flags.period,
        "30s",
        "how long a claim waits before the controller checks that its agent is live",
    )
    known.add("crd-check-interval", flags.period, "30s", "how often to look for the NodeClaim and Machine CRDs")
    known.add("stale-pv-discovery-interval", flags.period, "10s", "how often a stale PV is looked at without a change")
    known.add("resync", flags.duration, "10m", "how often every cached PV is looked at; 0s for never")
    known.add("worker-threads", flags.count, "10", "how many PVs are worked on at once, besides those that hang")
    # A claim and its PV take about seven requests in all, so the burst covers more than a hundred of them.
    known.add_daemon_flags(("15s", "10s", "2s"), qps=200, burst=1000)
    return known


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    return parser().parse(arguments)


def _words(text: str) -> list[str]:
    return [word.strip() for word in text.split(",") if word.strip()]


def _class_names(text: str) -> list[str]:
    for word in _words(text):
        if not flags.is_object_name(word):
            raise argparse.ArgumentTypeError(f"{word!r} is not a StorageClass's name; separate names with commas")
    return _words(text)


def _label_keys(text: str) -> list[str]:
    for word in _words(text):
        prefix, slash, name = word.rpartition("/")
        if not _LABEL_NAME.fullmatch(name) or (slash and not flags.is_object_name(prefix)):
            raise argparse.ArgumentTypeError(f"{word!r} is not a label's key, such as example.com/machine-id")
    return _words(text)


def _fraction(text: str) -> float:
    if (value := flags.number(text)) > 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a fraction from 0 to 1, such as 0.5")
    return value
