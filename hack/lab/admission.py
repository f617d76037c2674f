"""Real admission webhooks and policies, each confined to the objects of one test."""

import base64
import copy
import json
import ssl
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from common.kube.api import Api
from common.kube.documents import Json
from common.kube.errors import ApiError
from common.kube.resources import CONFIG_MAPS, VOLUMES, Resource
from lab.control_plane import ControlPlane
from lab.wait import until

_GROUP = "admissionregistration.k8s.io"
WEBHOOKS = Resource(_GROUP, "v1", "mutatingwebhookconfigurations", "MutatingWebhookConfiguration")
POLICIES = Resource(_GROUP, "v1", "validatingadmissionpolicies", "ValidatingAdmissionPolicy")
BINDINGS = Resource(_GROUP, "v1", "validatingadmissionpolicybindings", "ValidatingAdmissionPolicyBinding")
WRITES = "CREATE UPDATE DELETE"  # admission sees a patch as an UPDATE
_PROBE_REFUSED = "the probe is refused"


def of_class(storage_class: str) -> str:
    """A CEL condition that holds for the PVs or claims of that class, whatever the operation."""
    return f"[object, oldObject].exists(o, o != null && o.spec.?storageClassName.orValue('') == '{storage_class}')"


@dataclass(frozen=True, kw_only=True)
class Review:
    """One request that reached the webhook."""

    time: float
    operation: str
    name: str
    user: str
    dry_run: bool
    new: Json | None
    old: Json | None


@dataclass(frozen=True)
class _Rule:
    operations: str
    when: Callable[[Review], object] | None
    answer: Callable[[Review], Json]


class Webhook(ThreadingHTTPServer):
    """Allows everything until it is told otherwise. The latest rule that fits a request decides it.

    It sees the requests for `resource` that meet the CEL `condition`, dry runs too, and with `user` only that user's.
    `operations` are names from WRITES with spaces between them, and `when` narrows a rule further. The registration
    lives in etcd, so open the webhook before any backup that is restored while it is in use.
    """

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, plane: ControlPlane, condition: str, user: str = "", resource: Resource = VOLUMES) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(plane.certificate, plane.key)
        self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.api = plane.api
        self.name = _new_name()
        self.requests: list[Review] = []
        self.hanging: list[Review] = []
        self._rules: list[_Rule] = []
        self._released = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

        authority = base64.b64encode(plane.certificate.read_bytes()).decode()
        shared = {
            "clientConfig": {"url": f"https://127.0.0.1:{self.server_port}/", "caBundle": authority},
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "timeoutSeconds": 30,
        }
        hook = {"name": "webhook.lab.test", "rules": _rules(resource), "matchConditions": _conditions(condition, user)}
        probe = {"name": "probe.lab.test", "rules": _rules(CONFIG_MAPS), "matchConditions": _only_probe(self.name)}
        self.api.create(WEBHOOKS, {"metadata": {"name": self.name}, "webhooks": [shared | hook, shared | probe]})
        until(lambda: _probe_refused(self.api, self.name), "the webhook to be in force")

    def deny(self, message: str, operations: str = WRITES, when: Callable[[Review], object] | None = None) -> None:
        self._rules.append(_Rule(operations, when, lambda _: _denial(message)))

    def mutate(
        self,
        change: Callable[[Json], object],
        operations: str = "CREATE UPDATE",
        when: Callable[[Review], object] | None = None,
    ) -> None:
        """`change` edits the object in place."""

        def answer(review: Review) -> Json:
            change(changed := copy.deepcopy(review.new or {}))
            patch = [{"op": "add", "path": f"/{key}", "value": value} for key, value in changed.items()]
            encoded = base64.b64encode(json.dumps(patch).encode()).decode()
            return {"allowed": True, "patchType": "JSONPatch", "patch": encoded}

        self._rules.append(_Rule(operations, when, answer))

    def hang(
        self, operations: str = WRITES, when: Callable[[Review], object] | None = None, seconds: float | None = None
    ) -> None:
        """Such requests wait in `hanging` until `release`, or for `seconds`. The API server gives up after 30 s."""
        released = self._released

        def answer(review: Review) -> Json:
            self.hanging.append(review)
            released.wait(seconds)
            self.hanging.remove(review)
            return {"allowed": True}

        self._rules.append(_Rule(operations, when, answer))

    def release(self) -> None:
        """Drops every rule, and lets the hanging requests through."""
        self._rules = []
        self._released.set()
        self._released = threading.Event()

    def seen(self, operations: str = WRITES) -> list[Review]:
        return [review for review in self.requests if review.operation in operations.split()]

    def close(self) -> None:
        self.release()
        self.api.request("delete", WEBHOOKS, self.name)
        until(lambda: not _probe_refused(self.api, self.name), "the webhook to be out of force")
        self.shutdown()
        self.server_close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def decide(self, request: Json) -> Json:
        if request.get("name") == self.name:
            return _denial(_PROBE_REFUSED)
        review = Review(
            time=time.monotonic(),
            operation=request["operation"],
            name=request.get("name", ""),
            user=request["userInfo"]["username"],
            dry_run=request["dryRun"],
            new=request["object"],
            old=request["oldObject"],
        )
        self.requests.append(review)
        for rule in reversed(self._rules):
            if review.operation in rule.operations.split() and (not rule.when or rule.when(review)):
                return rule.answer(review)
        return {"allowed": True}


class _Handler(BaseHTTPRequestHandler):
    server: Webhook
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        try:
            super().handle()
        except (OSError, json.JSONDecodeError):
            return  # The API server hangs up when it gives up on a request, or is killed.

    def do_POST(self) -> None:
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = review.pop("request")
        body = json.dumps(review | {"response": {"uid": request["uid"], **self.server.decide(request)}}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """`Webhook.requests` is the log."""


@contextmanager
def policy(
    api: Api,
    condition: str,
    message: str,
    operations: str = WRITES,
    user: str = "",
    resource: Resource = VOLUMES,
) -> Iterator[None]:
    """While this is open, a ValidatingAdmissionPolicy refuses the requests that meet the CEL `condition`."""
    name = _new_name()
    _add_policy(api, name, _rules(resource, operations), _conditions(condition, user), message)
    try:
        wait_for_policies(api)
        yield
    finally:
        _remove_policy(api, name)
        wait_for_policies(api)


def wait_for_policies(api: Api) -> None:
    """Returns once every change to a policy so far is in force. The server takes them up in the order they came."""
    name = _new_name()
    _add_policy(api, name, _rules(CONFIG_MAPS), _only_probe(name), _PROBE_REFUSED)
    until(lambda: _probe_refused(api, name), "the admission policies to be in force")
    _remove_policy(api, name)


def _add_policy(api: Api, name: str, rules: list[Json], conditions: list[Json], message: str) -> None:
    spec = {
        "matchConstraints": {"resourceRules": rules},
        "matchConditions": conditions,
        "validations": [{"expression": "false", "message": message}],
    }
    api.create(POLICIES, {"metadata": {"name": name}, "spec": spec})
    api.create(BINDINGS, {"metadata": {"name": name}, "spec": {"policyName": name, "validationActions": ["Deny"]}})


def _remove_policy(api: Api, name: str) -> None:
    api.request("delete", BINDINGS, name)
    api.request("delete", POLICIES, name)


def _new_name() -> str:
    return f"lab-{uuid.uuid4().hex[:12]}"


def _rules(resource: Resource, operations: str = WRITES) -> list[Json]:
    kind = {"apiGroups": [resource.group], "apiVersions": [resource.version], "resources": [resource.plural]}
    return [kind | {"operations": operations.split()}]


def _conditions(condition: str, user: str) -> list[Json]:
    by_user = [{"name": "user", "expression": f"request.userInfo.username == '{user}'"}] if user else []
    return [{"name": "scope", "expression": condition}, *by_user]


def _only_probe(name: str) -> list[Json]:
    return _conditions(f"object != null && object.metadata.?name.orValue('') == '{name}'", "")


def _probe_refused(api: Api, name: str) -> bool:
    """Tries a ConfigMap of that name, without storing it."""
    try:
        api.create(CONFIG_MAPS, {"metadata": {"name": name}}, "default", {"dryRun": "All"})
    except ApiError as error:
        if _PROBE_REFUSED not in str(error):
            raise
        return True
    return False


def _denial(message: str) -> Json:
    return {"allowed": False, "status": {"code": 403, "message": message}}
