"""Asks the server what the user may do, so that a command does not find out halfway."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from common.kube.api import Api
from common.kube.resources import ACCESS_REVIEWS, Resource


class Need(NamedTuple):
    verbs: str  # These are separated by spaces.
    resource: Resource
    namespace: str = ""
    subresource: str = ""
    name: str = ""


def denied(api: Api, needs: Iterable[Need]) -> Iterator[str]:
    """A sentence for each permission that the user lacks."""
    for verbs, resource, namespace, subresource, name in needs:
        for verb in verbs.split():
            attributes = {"group": resource.group, "resource": resource.plural, "subresource": subresource}
            attributes |= {"namespace": namespace, "name": name, "verb": verb}
            if not api.create(ACCESS_REVIEWS, {"spec": {"resourceAttributes": attributes}})["status"]["allowed"]:
                what = f"{resource}/{subresource}" if subresource else str(resource)
                where = f"in the namespace {namespace}" if namespace else "in a ClusterRole"
                yield f'you need the verb "{verb}" on "{what}" {where}'
