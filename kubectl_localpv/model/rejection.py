"""A write of an agent that the API server refused or altered, as an Event tells of it."""

from datetime import datetime

from common.runtime.frozen import frozen


@frozen(kw_only=True)
class Rejection:
    kind: str  # This is "PersistentVolume", or "Node" if the PV could not be created.
    name: str
    uid: str
    time: datetime
    message: str  # This has the disk's path on the host and the server's words.
