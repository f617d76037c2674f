"""Asks the server what the user may do, so that a command does not find out halfway."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from common.kube.api import Api
from common.kube.documents import Json
from common.kube.resources import ACCESS_REVIEWS, Resource


class Need(NamedTuple):
    verbs: str  # These are separated by spaces.
    resource: Resource
    namespace: str = ""
    subresource: str = ""
    name: str = ""

    @property
    def what(self) -> str:
        return f"{self.resource}/{self.subresource}" if self.subresource else str(self.resource)

    def attributes(self, verb: str) -> Json:
        """As an access review takes them."""
        kind = {"group": self.resource.group, "resource": self.resource.plural, "subresource": self.subresource}
        return kind | {"namespace": self.namespace, "name": self.name, "verb": verb}


def denied(api: Api, needs: Iterable[Need]) -> Iterator[str]:
    """A sentence for each permission that the user lacks."""
    for need in needs:
        for verb in need.verbs.split():
            if not api.create(ACCESS_REVIEWS, {"spec": {"resourceAttributes": need.attributes(verb)}})["status"][
                "allowed"
            ]:
                where = f"in the namespace {need.namespace}" if need.namespace else "in a ClusterRole"
                yield f'you need the verb "{verb}" on "{need.what}" {where}'
