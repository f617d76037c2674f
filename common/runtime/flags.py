"""Command-line flags in Go's conventions, and the ones that both daemons have."""

import argparse
import math
import os
import re
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import NoReturn

from common.runtime.errors import UsageError
from common.runtime.units import parse_duration

# klog's flags are accepted so that existing manifests start. Logs always go to stderr.
_KLOG = (
    "add_dir_header alsologtostderr alsologtostderrthreshold legacy_stderr_threshold_behavior log_backtrace_at log_dir "
    "log_file log_file_max_size logtostderr one_output skip_headers skip_log_headers stderrthreshold vmodule"
)
_OBJECT_NAME = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")


def version() -> str:
    return metadata.version("local-volume-provisioner")


def boolean(text: str) -> bool:
    if text.lower() not in ("1", "t", "true", "0", "f", "false"):
        raise argparse.ArgumentTypeError(f"{text!r} is not true or false")
    return text.lower() in ("1", "t", "true")


def duration(text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def period(text: str) -> float:
    """A duration that paces a loop."""
    if not (seconds := duration(text)):
        raise argparse.ArgumentTypeError("must be longer than 0s")
    return seconds


def count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def number(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 up")
    return value


def is_object_name(text: str) -> bool:
    return len(text) <= 253 and _OBJECT_NAME.fullmatch(text) is not None


def _object_name(text: str) -> str:
    if text and not is_object_name(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a name; use lower-case letters, digits, '-' and '.'")
    return text


def _url_path(text: str) -> str:
    if not text.startswith("/") or text in ("/ready", "/healthz"):
        raise argparse.ArgumentTypeError(f"{text!r} must start with / and differ from /ready and /healthz")
    return text


class Flags(argparse.ArgumentParser):
    """One dash or two, `=` or a space. A mistake raises UsageError."""

    def __init__(self, program: str, description: str) -> None:
        super().__init__(prog=program, description=description, usage="%(prog)s [flags]", allow_abbrev=False)
        self.add_argument("--version", action="version", version=f"{program} {version()}")

    def add(self, name: str, kind: Callable[[str], object], default: str, purpose: str) -> None:
        """The default is written as a user would type it."""
        shown = f"{purpose} (default {default})" if default else purpose
        if kind is boolean:
            self.add_argument(
                f"--{name}", type=kind, default=default, nargs="?", const=True, metavar="BOOL", help=shown
            )
        else:
            value = "DURATION" if kind in (duration, period) else "N" if kind in (count, number, int) else "TEXT"
            self.add_argument(f"--{name}", type=kind, default=default, metavar=value, help=shown)

    def add_daemon_flags(self, lease_timing: tuple[str, str, str], qps: int, burst: int) -> None:
        self.add("kubeconfig", str, "", "credentials; otherwise $KUBECONFIG, the service account, or ~/.kube/config")
        self.add("kube-api-endpoint", str, "", "the API server's address, in place of the one in the credentials")
        self.add("kube-api-qps", number, str(qps), "sustained requests a second; 0 for no limit")
        self.add("kube-api-burst", count, str(burst), "requests allowed at once above that rate")
        self.add("listen-address", str, ":8080", "where metrics, /ready and /healthz are served; empty for nowhere")
        self.add("metrics-path", _url_path, "/metrics", "the route of the metrics")
        self.add("leader-elect", boolean, "true", "act only while holding a Lease")
        self.add("leader-elect-resource-name", _object_name, self.prog, "the Lease; an agent appends its Node's name")
        self.add("leader-elect-resource-namespace", _object_name, "", "otherwise $MY_NAMESPACE, or the credentials'")
        self.add("leader-elect-lease-duration", period, lease_timing[0], "how long a standby waits for a silent leader")
        self.add("leader-elect-renew-deadline", period, lease_timing[1], "how long a leader acts without a renewal")
        self.add("leader-elect-retry-period", period, lease_timing[2], "the time between renewals")
        self.add("v", int, "0", "verbosity; 4 or more adds debug lines")
        for name in _KLOG.split():
            self.add_argument(f"--{name}", nargs="?", help=argparse.SUPPRESS)

    def parse(self, arguments: Sequence[str]) -> argparse.Namespace:
        known = self._option_string_actions
        return self.parse_args([f"-{word}" if f"-{word.partition('=')[0]}" in known else word for word in arguments])

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see {self.prog} --help")


def own_namespace(fallback: str) -> str:
    return os.environ.get("MY_NAMESPACE") or fallback
