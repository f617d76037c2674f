"""Leader election by Lease.

The `kubernetes` package's elector has no request timeout, and gives two leaders when one's requests stall. Here
leadership is a deadline on this machine's monotonic clock, counted from when the last good renewal was sent, so it
ends on time whatever the network does. A standby waits for the holder's whole duration, counted from when it saw the
Lease change. No two machines' clocks are compared.
"""

import math
import socket
import threading
import uuid
from collections.abc import Callable, Mapping
from dataclasses import replace

import structlog

from common.kube.api import Api
from common.kube.documents import Json
from common.kube.errors import ApiError, Conflict, NotFound
from common.kube.resources import LEASES
from common.runtime.frozen import frozen
from common.runtime.pacing import backoff

log = structlog.get_logger()

STANDBY_POLL = 2.0  # standbys are few, so they can look often however slow the renewals are


@frozen
class LeaseSettings:
    namespace: str
    name: str
    duration: float
    renew_deadline: float
    retry_period: float


class Elector:
    """With no settings, election is off, and the process leads from `run` until `resign`.

    `metadata` gives labels, annotations and owners for the Lease, or None while no Lease should be made. Processes
    that hold a lock of the same `lock_name` exclude each other by that, so one takes over from another without waiting.
    """

    def __init__(
        self,
        api: Api,
        settings: LeaseSettings | None,
        on_change: Callable[[], None],
        metadata: Callable[[], Mapping[str, object] | None] = dict,
    ) -> None:
        self.term = 0  # grows each time this process becomes the leader
        self.error: ApiError | None = None
        timeout = min(api.timeout, settings.renew_deadline / 3) if settings else api.timeout
        self._api = replace(api, limit=None, attempts=1, timeout=timeout)
        self._clock = api.clock
        self._settings = settings
        self._on_change = on_change
        self._metadata = metadata
        self._lock_name = ""
        self._identity = f"{socket.gethostname()}_{uuid.uuid4().hex[:12]}"
        self._deadline = -math.inf
        self._announced = False
        self._held: Json | None = None  # the Lease as we last wrote it
        self._last_metadata: Mapping[str, object] = {}
        self._other_holder: Json = {}  # the last record seen of another holder
        self._other_holder_seen = 0.0
        self._stopped = threading.Event()
        self._wake = threading.Event()

    @property
    def leading(self) -> bool:
        return self._clock.monotonic() < self._deadline

    def problems(self) -> list[str]:
        """A standby has none, or a surge rollout would never finish."""
        if self.leading or (self._other_holder and not self.error):
            return []
        return [str(self.error or "it has not tried to take its Lease yet")]

    def run(self, lock_name: str = "") -> None:
        """Campaigns and renews until `resign`, then gives the Lease up."""
        self._lock_name = lock_name
        self._identity += f"@{lock_name}" if lock_name else ""
        if settings := self._settings:
            self._campaign(settings)
            self._deadline = -math.inf
            self._release(settings)
        else:
            self._extend(math.inf)
            self._announce()
            self._stopped.wait()
            self._deadline = -math.inf

    def resign(self) -> None:
        self._stopped.set()
        self._wake.set()

    def poke(self) -> None:
        """Tries at once, because what `metadata` returns has changed."""
        self._wake.set()

    def renew_if_outdated(self) -> None:
        """Renews early if the metadata has changed, but at most once in STANDBY_POLL."""
        if not (self._settings and self._held and (metadata := self._metadata())):
            return
        renewed_at = self._deadline - self._settings.renew_deadline
        if metadata != self._last_metadata and self._clock.monotonic() - renewed_at > STANDBY_POLL:
            self.poke()

    def _campaign(self, settings: LeaseSettings) -> None:
        failures = 0
        while not self._stopped.is_set():
            self._wake.clear()
            try:
                self._attempt(settings)
                failures, self.error = 0, None
                wait = settings.retry_period if self._held else min(settings.retry_period, STANDBY_POLL)
            except ApiError as error:
                failures += 1
                self._held = None  # our write may have landed: read before the next one
                if not isinstance(error, Conflict):
                    if self.error is None or self.error.status != error.status:
                        log.warning("cannot take or renew the Lease", lease=settings.name, error=str(error))
                    self.error = error
                wait = max(error.retry_after, backoff(failures, 0.2, min(settings.retry_period, 10)))
            self._announce()
            self._wake.wait(wait)

    def _attempt(self, settings: LeaseSettings) -> None:
        metadata = self._metadata()
        if metadata is None:
            return
        lease = self._held or self._api.get(LEASES, settings.name, settings.namespace)
        if not self._is_free(lease, settings):
            self._deadline = -math.inf
            return
        sent = self._clock.monotonic()
        body = self._claim(lease, settings, metadata)
        if lease is None:
            self._held = self._api.create(LEASES, body, settings.namespace)
        else:
            try:
                self._held = self._api.request("update", LEASES, settings.name, settings.namespace, body=body)
            except NotFound as error:
                raise Conflict(str(error)) from None
        self._other_holder, self._last_metadata = {}, metadata
        self._extend(sent + settings.renew_deadline)

    def _is_free(self, lease: Json | None, settings: LeaseSettings) -> bool:
        now = self._clock.monotonic()
        if lease is not None:  # a Lease that someone deleted tells nothing: its holder may still be acting
            holder = lease["spec"].get("holderIdentity") or ""
            if holder in ("", self._identity) or (self._lock_name and holder.endswith(f"@{self._lock_name}")):
                return True
            if lease["spec"] != self._other_holder:
                self._other_holder, self._other_holder_seen = lease["spec"], now
        duration: float = self._other_holder.get("leaseDurationSeconds") or settings.duration
        return not self._other_holder or now - self._other_holder_seen >= duration

    def _claim(self, lease: Json | None, settings: LeaseSettings, metadata: Mapping[str, object]) -> Json:
        now = self._clock.now().strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = dict(lease["spec"]) if lease else {}
        if spec.get("holderIdentity") != self._identity:
            spec |= {"acquireTime": now, "leaseTransitions": spec.get("leaseTransitions", -1) + 1}
        spec |= {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": math.ceil(settings.duration),
            "renewTime": now,
        }
        return {"metadata": {**(lease["metadata"] if lease else {"name": settings.name}), **metadata}, "spec": spec}

    def _extend(self, deadline: float) -> None:
        if not self.leading:
            self._announce()  # a lapse counts as a loss, however short
            self.term += 1
        self._deadline = deadline

    def _announce(self) -> None:
        if (leading := self.leading) != self._announced:
            self._announced = leading
            log.info("leading" if leading else "standing by", identity=self._identity)
            self._on_change()

    def _release(self, settings: LeaseSettings) -> None:
        try:
            lease = self._held or (self._api.get(LEASES, settings.name, settings.namespace) if self.term else None)
            if lease and lease["spec"].get("holderIdentity") == self._identity:
                lease["spec"]["holderIdentity"] = ""
                self._api.request("update", LEASES, settings.name, settings.namespace, body=lease)
        except ApiError as error:
            log.warning("the Lease was not given up, so it has to expire", error=str(error))
