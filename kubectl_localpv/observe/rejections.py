"""Reads the Events in which agents tell of refused writes."""

from datetime import datetime, timedelta

from common.contract import names
from common.contract.ownership import PROVISIONER
from common.kube.api import Api
from common.kube.documents import Json
from common.kube.resources import EVENTS
from kubectl_localpv.model.rejection import Rejection

# An agent repeats the Event within this time for as long as it is refused. A server may keep Events for much longer.
_REPEATED_WITHIN = timedelta(hours=1)


def read_rejections(api: Api) -> list[Rejection]:
    """The recent ones, newest first. Events about PVs and Nodes are in the namespace `default`."""
    found = []
    for event in api.items(EVENTS, "default", {"fieldSelector": f"reason={names.WRITE_REJECTED}"}):
        about = event["involvedObject"]
        found.append(
            Rejection(
                kind=about.get("kind", ""),
                name=about.get("name", ""),
                uid=about.get("uid", ""),
                time=datetime.fromisoformat(event.get("lastTimestamp") or event["metadata"]["creationTimestamp"]),
                message=event.get("message", ""),
            )
        )
    oldest = api.clock.now() - _REPEATED_WITHIN
    return sorted((entry for entry in found if entry.time > oldest), key=lambda entry: entry.time, reverse=True)


def last_agent_write(volume: Json) -> datetime | None:
    """When the server last stored a write of an agent to this PV."""
    managers = volume["metadata"].get("managedFields", ())
    times = [entry["time"] for entry in managers if entry.get("manager") == PROVISIONER and entry.get("time")]
    return datetime.fromisoformat(max(times)) if times else None
