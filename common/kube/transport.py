"""Credentials and HTTP: the one module that sends requests through the `kubernetes` package.

Its typed APIs and models are left alone. They cost 18 MiB and most of a second, and drop fields they don't know.
"""

import http.client
import json
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import urllib3
import yaml
from kubernetes.client import ApiClient, Configuration
from kubernetes.client.exceptions import ApiException
from kubernetes.config import ConfigException, incluster_config, kube_config

from common.kube.errors import Unavailable
from common.runtime.clock import Clock
from common.runtime.errors import UsageError

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
CONNECT_TIMEOUT = 5.0
RELOAD_INTERVAL = 1.0  # a rejected credential is read again, but an exec plugin is not run in a loop
_BAD_CREDENTIALS = (ConfigException, OSError, yaml.YAMLError, ValueError, TypeError, KeyError, AttributeError)


@contextmanager
def _network(server: str) -> Iterator[None]:
    try:
        yield
    except (urllib3.exceptions.HTTPError, http.client.HTTPException, ApiException, ConfigException, OSError) as error:
        cause = error.reason if isinstance(error, ApiException) else error
        raise Unavailable(f"no answer from {server}: {' '.join(str(cause).split())}") from None


class Response:
    def __init__(self, raw: urllib3.BaseHTTPResponse, server: str) -> None:
        self._raw = raw
        self._server = server
        self.status = raw.status
        wait = raw.headers.get("Retry-After", "")
        self.retry_after = float(wait) if wait.isdecimal() else 0.0

    def read(self) -> bytes:
        with _network(self._server):
            return self._raw.data

    def lines(self) -> Iterator[bytes]:
        """Each line of a streamed body, as soon as it is whole."""
        rest = b""
        try:
            with _network(self._server):
                for chunk in self._raw.stream(1 << 16):
                    *lines, rest = (rest + chunk).split(b"\n")
                    yield from lines
        finally:
            self.close()

    def close(self) -> None:
        self._raw.close()
        self._raw.release_conn()

    def interrupt(self) -> None:
        """Ends a read that another thread is blocked in."""
        try:
            self._raw.shutdown()
        except (OSError, ValueError, RuntimeError):
            return  # it has ended by itself


class Transport:
    """Finds credentials as kubectl does: `kubeconfig`, $KUBECONFIG, the pod's service account, ~/.kube/config."""

    def __init__(self, agent: str, clock: Clock, kubeconfig: str = "", context: str = "", server: str = "") -> None:
        self._agent = agent
        self._clock = clock
        self._context = context
        self._server = (server if "://" in server or not server else f"https://{server}").rstrip("/")
        self._kubeconfig = kubeconfig or os.environ.get("KUBECONFIG", "")
        if not self._kubeconfig and (context or "KUBERNETES_SERVICE_HOST" not in os.environ):
            self._kubeconfig = os.path.expanduser("~/.kube/config")
        self._lock = threading.Lock()
        self.namespace = "default"  # the service account's, or the kubeconfig context's
        self._client = self._connect()
        self._loaded = clock.monotonic()

    def send(
        self, method: str, path: str, query: Mapping[str, str], headers: Mapping[str, str], body: Any, timeout: float
    ) -> Response:
        client = self._client
        server = self._server or client.configuration.host  # the library resets its own with each token it hands out
        with _network(server):
            _, url, all_headers, _, _ = client.param_serialize(
                method,
                path,
                query_params=dict(query),
                header_params=dict(headers),
                auth_settings=["BearerToken"],
                _host=server,
            )
            timeouts = (min(timeout, CONNECT_TIMEOUT), timeout)
            reply = client.call_api(method, url, all_headers, body, _request_timeout=timeouts)
        return Response(reply.response, server)

    def reload_credentials(self) -> bool:
        """Reads the credentials again after the server rejected them. False if that brought nothing to try."""
        with self._lock:
            if self._clock.monotonic() - self._loaded < RELOAD_INTERVAL:
                return False
            self._loaded = self._clock.monotonic()
            try:
                self._client = self._connect()
            except UsageError:
                return False
            return True

    def _connect(self) -> Any:
        settings = Configuration()
        try:
            if self._kubeconfig:
                self._load_kubeconfig(settings)
            else:
                self._load_service_account(settings)
        except _BAD_CREDENTIALS as error:
            source = f"kubeconfig {self._kubeconfig}" if self._kubeconfig else "the pod's service account"
            # A YAML error quotes the line, which may hold a token.
            cause = "it is not valid YAML" if isinstance(error, yaml.YAMLError) else " ".join(str(error).split())
            raise UsageError(f"cannot use {source}: {cause}; point --kubeconfig or KUBECONFIG at a good one") from None
        if self._server:
            settings.host = self._server
        settings.proxy = settings.proxy  # once set, it is not looked up in the environment for each request
        settings.retries = False  # the default resends a stalled write
        settings.keep_alive = True
        settings.connection_pool_maxsize = 32
        client = ApiClient(settings)
        client.user_agent = self._agent
        return client

    def _load_service_account(self, settings: Any) -> None:
        incluster_config.load_incluster_config(settings)
        if (SERVICE_ACCOUNT / "namespace").exists():
            self.namespace = (SERVICE_ACCOUNT / "namespace").read_text().strip()

    def _load_kubeconfig(self, settings: Any) -> None:
        merged = kube_config.KubeConfigMerger(self._kubeconfig).config
        if merged is None:
            raise ConfigException("there is no such file")
        loader = kube_config.KubeConfigLoader(merged, active_context=self._context or None, config_base_path=None)
        loader.load_and_set(settings)
        context = loader.current_context["context"]
        self.namespace = context.get("namespace") or "default"
        user = merged["users"].get_with_name(context.get("user"), safe=True) if "users" in merged else None
        if user and "exec" in user["user"] and not (settings.api_key or settings.cert_file):
            # The library logs the failure and would go on anonymously.
            raise ConfigException(f"its credential plugin {json.dumps(user['user']['exec']['command'])} failed")
