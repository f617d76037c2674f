"""API objects as the plain JSON that the server sends."""

from typing import Any

Json = dict[str, Any]


def version_of(document: Json) -> int:
    """The resource version. Those of one kind of object are ordered, unless etcd was restored."""
    return int(document["metadata"].get("resourceVersion") or 0)
