"""Tells from their Leases which agents are running."""

from datetime import datetime, timedelta

from common.contract import names
from common.kube.api import Api
from common.kube.resources import LEASES


def read_live_agents(api: Api) -> dict[str, bool]:
    """Whether an agent holds a fresh Lease, by the Lease's node label.

    This compares two machines' clocks, so it is shown to people and never decides a change.
    """
    live: dict[str, bool] = {}
    for lease in api.items(LEASES, query={"labelSelector": names.NODE}):
        node, spec = lease["metadata"]["labels"][names.NODE], lease.get("spec", {})
        live.setdefault(node, False)
        if spec.get("holderIdentity") and spec.get("renewTime"):
            end = datetime.fromisoformat(spec["renewTime"]) + timedelta(seconds=spec.get("leaseDurationSeconds", 0))
            live[node] |= api.clock.now() < end
    return live
