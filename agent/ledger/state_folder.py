"""The state folder, and the lock that lets one agent at a time use it. A Lease alone does not fence."""

import fcntl
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import structlog

from agent.ledger.file import Ledger, LedgerError
from common.contract import names
from common.kube.api import Api
from common.kube.errors import ApiError
from common.kube.resources import ACCESS_REVIEWS, CLAIMS, LEASES, VOLUMES

log = structlog.get_logger()

DEFAULT_STATE_DIR = "/var/lib/local-volume-provisioner"
POLL = 0.2


class StateFolder:
    def __init__(self, folder: Path, api: Api, lease_namespace: str | None) -> None:
        self.problems = ["the state folder is not open yet"]
        self.taken = False
        self.lock_name = ""  # the same for every process that uses this folder
        self._folder = folder
        self._api = api
        self._lease_namespace = lease_namespace
        self._descriptor: int | None = None
        self._settled = threading.Event()

    def wait(self) -> bool:
        """Blocks another thread until `take` has finished, and returns the same result."""
        self._settled.wait()
        return self.taken

    def take(self, ledger: Ledger, stopping: Callable[[], bool]) -> bool:
        """Waits for the lock, keeps it until the process ends, and loads the ledger. False if it is stopped first."""
        told = ""
        while not stopping():
            try:
                self._lock()
                ledger.load()
                self.taken = True
                break
            except BlockingIOError:
                self.problems, why = [], "another agent has the state folder"
            except LedgerError as error:
                self.problems = [why := str(error)]
            except OSError as error:
                why = f"cannot use the state folder {self._folder}: {error.strerror}; mount a hostPath there"
                if why != told:
                    self.problems = [why, *self._missing_permissions()]
            if why != told:
                (log.error if self.problems else log.info)("standing by", why=self.problems or why)
                told = why
            self._api.clock.sleep(1 if self.problems else POLL)
        self._settled.set()
        return self.taken

    def _lock(self) -> None:
        if self._descriptor is None:
            # Made inside a pod, the default folder would vanish with it and take the history along.
            if self._folder != Path(DEFAULT_STATE_DIR):
                self._folder.mkdir(parents=True, exist_ok=True)
            self._descriptor = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
        fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # on the folder, so a read-only one works too
        self.lock_name = names.digest(
            str(os.fstatvfs(self._descriptor).f_fsid), str(os.fstat(self._descriptor).st_ino)
        )[:12]

    def _missing_permissions(self) -> list[str]:
        """The RBAC rules that are missing.

        A pod with no state folder most likely has upstream's manifest, and so its RBAC too.
        """
        needs = [("patch", VOLUMES, ""), ("get", CLAIMS, "")]
        if self._lease_namespace:
            needs += [(verb, LEASES, self._lease_namespace) for verb in ("get", "create", "update")]
        missing = []
        with suppress(ApiError):
            for verb, resource, namespace in needs:
                wanted = {"verb": verb, "group": resource.group, "resource": resource.plural, "namespace": namespace}
                if not self._api.create(ACCESS_REVIEWS, {"spec": {"resourceAttributes": wanted}})["status"]["allowed"]:
                    where = f"namespace {namespace}" if namespace else "a ClusterRole"
                    missing.append(f'grant the verb "{verb}" on "{resource}" in {where}')
        return missing
