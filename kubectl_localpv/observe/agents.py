"""Tells from their Leases which agents and controllers are running, and what they report."""

from collections.abc import Callable
from datetime import datetime, timedelta

from common.contract import names
from common.contract.self_report import SelfReport
from common.kube.api import Api
from common.kube.errors import Forbidden
from common.kube.resources import LEASES
from kubectl_localpv.model.holder import Holder, Liveness

CLOCKS_MAY_DIFFER_BY = 60  # seconds. An agent's Lease has more than this to spare by itself.


def read_holders(api: Api, label: str) -> list[Holder]:
    """Of the Leases with that label.

    This compares two machines' clocks, so it can make a command refuse, but never makes one act.
    """
    found = []
    for lease in api.items_quickly(LEASES, {"labelSelector": label}):
        meta, spec, live = lease["metadata"], lease.get("spec", {}), False
        if spec.get("holderIdentity") and spec.get("renewTime"):
            seconds = spec.get("leaseDurationSeconds", 0) + (CLOCKS_MAY_DIFFER_BY if label == names.CONTROLLER else 0)
            end = datetime.fromisoformat(spec["renewTime"]) + timedelta(seconds=seconds)
            live = api.clock.now() < end
        report = SelfReport.of(meta.get("annotations", {}))
        found.append(
            Holder(namespace=meta["namespace"], node=meta["labels"].get(names.NODE, ""), live=live, report=report)
        )
    return found


def read_liveness(api: Api) -> Liveness:
    """It knows of no Lease if the user may not list them."""
    return Liveness(read_agents_if_allowed(api, lambda _: None) or ())


def read_agents_if_allowed(api: Api, warn: Callable[[str], None]) -> list[Holder] | None:
    try:
        return read_holders(api, names.NODE)
    except Forbidden:
        warn("Warning: whether agents are live was not checked; that needs list on leases everywhere")
        return None
