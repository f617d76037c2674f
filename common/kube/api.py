"""The API client: plain JSON in and out, with a rate limit, timeouts and errors that say what to do."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from common.kube.documents import Json
from common.kube.errors import ApiError, Conflict, Expired, Forbidden, NotFound, NotLeading, Unavailable
from common.kube.resources import PODS, Resource
from common.kube.transport import Response, Transport
from common.runtime.clock import Clock
from common.runtime.frozen import frozen
from common.runtime.pacing import RateLimit

Query = Mapping[str, str]

DRY_RUN = {"dryRun": "All"}  # the query of a write that the server only checks
PAGE_SIZE = 250
WATCH_SILENCE = 80.0  # longer than a watch is asked to last, so such a silence is a dead connection
LONGEST_RETRY_AFTER = 10.0  # a longer wait is left to the caller's own back-off
_METADATA = "application/json;as={};g=meta.k8s.io;v=v1,application/json"
_METHODS = {"create": "POST", "update": "PUT", "patch": "PATCH", "delete": "DELETE"}
_ERRORS: dict[int, type[ApiError]] = {403: Forbidden, 404: NotFound, 409: Conflict, 410: Expired}


@frozen
class Api:
    transport: Transport
    clock: Clock
    limit: RateLimit | None = None
    timeout: float = 15.0
    attempts: int = 4  # only a request that the server turned away unread is sent again
    may_write: Callable[[], bool] | None = None

    def guarded(self, may_write: Callable[[], bool]) -> "Api":
        """A client that asks `may_write` just before it sends each write, after any waiting."""
        return replace(self, may_write=may_write)

    def get(self, resource: Resource, name: str, namespace: str = "") -> Json | None:
        """The object as the server has it now, or None."""
        try:
            return self.request("get", resource, name, namespace)
        except NotFound:
            return None

    def create(self, resource: Resource, body: Json, namespace: str = "", query: Query | None = None) -> Json:
        return self.request("create", resource, "", namespace, body=body, query=query)

    def patch(self, resource: Resource, name: str, changes: Json, namespace: str = "") -> Json:
        """A JSON merge patch. `metadata.uid` and `metadata.resourceVersion` in it act as preconditions."""
        return self.request("patch", resource, name, namespace, body=changes)

    def delete(
        self, resource: Resource, name: str, namespace: str = "", *, uid: str, version: int = 0, propagation: str = ""
    ) -> Json:
        """Deletes the object only if it has that UID and, when given, that resource version."""
        body: Json = {"preconditions": {"uid": uid} | ({"resourceVersion": str(version)} if version else {})}
        if propagation:
            body["propagationPolicy"] = propagation
        return self.request("delete", resource, name, namespace, body=body)

    def pages(
        self,
        resource: Resource,
        namespace: str = "",
        query: Query | None = None,
        metadata_only: bool = False,
        *,
        most_pages: int = 0,
    ) -> Iterator[Json]:
        """A list, a page at a time, so that memory does not depend on its length.

        For each page the server goes through all that is left, so the time grows with the square of the length.
        `most_pages` trades memory against that, by making the pages after the first as large as it takes. It has no
        effect with a selector, since the server then does not tell how much is left.
        """
        query = {"limit": str(PAGE_SIZE), **(query or {})}
        accept = _METADATA.format("PartialObjectMetadataList") if metadata_only else ""
        while True:
            page = self.request("list", resource, "", namespace, query=query, accept=accept)
            page["items"] = page.get("items") or []
            yield page
            if not (token := page["metadata"].get("continue")):
                return
            query.pop("resourceVersion", None)
            query["continue"] = token
            if most_pages:
                share = math.ceil(page["metadata"].get("remainingItemCount", 0) / most_pages)
                query["limit"] = str(max(int(query["limit"]), share))

    def items(
        self, resource: Resource, namespace: str = "", query: Query | None = None, metadata_only: bool = False
    ) -> Iterator[Json]:
        for page in self.pages(resource, namespace, query, metadata_only):
            yield from page["items"]

    def items_quickly(self, resource: Resource, query: Query | None = None, metadata_only: bool = False) -> list[Json]:
        """Of all namespaces. A list of more than a page comes in one piece from the server's cache, which may lag."""
        first = next(self.pages(resource, "", query, metadata_only))
        if not first["metadata"].get("continue"):
            return list(first["items"])
        return list(self.items(resource, "", {**(query or {}), "limit": "0", "resourceVersion": "0"}, metadata_only))

    def watch(self, resource: Resource, namespace: str, query: Query, metadata_only: bool = False) -> Response:
        """Opens a watch, to be read with `watch_events`."""
        query = {**query, "watch": "true", "allowWatchBookmarks": "true"}
        accept = _METADATA.format("PartialObjectMetadata") if metadata_only else ""
        call = _Call("watch", resource.path(namespace), str(resource), namespace, query, None, accept)
        return self._send(call, WATCH_SILENCE)

    def discover(self, path: str) -> Json:
        """A document that is not an object, such as /apis/<group>."""
        return _decode(self._send(_Call("get", path, path, "", {}, None, ""), self.timeout).read())

    def log(self, pod: str, namespace: str, query: Query) -> str:
        call = _Call("get", PODS.path(namespace, pod, "log"), "pods/log", namespace, query, None, "*/*")
        return self._send(call, self.timeout).read().decode(errors="replace")

    def request(
        self,
        verb: str,
        resource: Resource,
        name: str = "",
        namespace: str = "",
        *,
        subresource: str = "",
        body: Json | None = None,
        query: Query | None = None,
        accept: str = "",
    ) -> Json:
        what = f"{resource}/{subresource}" if subresource else str(resource)
        call = _Call(verb, resource.path(namespace, name, subresource), what, namespace, query or {}, body, accept)
        return _decode(self._send(call, self.timeout).read())

    def _send(self, call: "_Call", timeout: float) -> Response:
        method = _METHODS.get(call.verb, "GET")
        headers = {
            "Accept": call.accept or "application/json",
            "Content-Type": "application/merge-patch+json" if method == "PATCH" else "application/json",
        }
        attempt, reloaded = 0, False
        while True:
            attempt += 1
            if self.limit:
                self.limit.wait()
            if method != "GET" and self.may_write and not self.may_write():
                raise NotLeading(f"did not {call.verb} {call.what}: this process is not the leader")
            response = self.transport.send(method, call.path, call.query, headers, call.body, timeout)
            if response.status < 300:
                return response
            error = call.failure(response)
            if response.status == 401 and not reloaded and (reloaded := self.transport.reload_credentials()):
                continue
            turned_away = response.status == 429 or method == "GET"
            if not (turned_away and 0 < error.retry_after <= LONGEST_RETRY_AFTER and attempt < self.attempts):
                raise error
            self.clock.sleep(error.retry_after)


@frozen
class _Call:
    verb: str
    path: str
    what: str
    namespace: str
    query: Query
    body: Json | None
    accept: str

    def failure(self, response: Response) -> ApiError:
        data = response.read()
        try:
            detail = str(_decode(data).get("message", ""))
        except Unavailable:
            detail = data[:200].decode(errors="replace")
        detail = " ".join(detail.split())
        where = f" in namespace {self.namespace}" if self.namespace else ""
        if response.status == 403 and f"cannot {self.verb} " in detail:
            detail = f'grant the verb "{self.verb}" on "{self.what}"{where or " in a ClusterRole"} ({detail})'
        elif response.status == 401:
            detail = "the server rejects the credentials; renew the token or certificate"
        message = f"cannot {self.verb} {self.what}{where}: HTTP {response.status}: {detail}"
        return _error(message, response.status, response.retry_after)


def watch_events(response: Response) -> Iterator[tuple[str, Json]]:
    """The type and object of each event, until the server ends the watch."""
    for line in response.lines():
        event = _decode(line)
        if event["type"] == "ERROR":
            status = event["object"]
            raise _error(f"the watch ended: {status.get('message')}", status.get("code", 500))
        yield event["type"], event["object"]


def _error(message: str, status: int, retry_after: float = 0) -> ApiError:
    kind = Unavailable if status in (401, 429) or status >= 500 else _ERRORS.get(status, ApiError)
    return kind(message, status, retry_after)


def _decode(data: bytes) -> Json:
    try:
        document = json.loads(data)
    except ValueError:
        document = None
    if not isinstance(document, dict):
        raise Unavailable(f"the answer is not the API server's JSON; check its address: {data[:60]!r}")
    return document
