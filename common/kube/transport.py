"""Credentials and HTTP: the one module that sends requests, on the connections that the `kubernetes` package sets up.

Its typed APIs and models are left alone. They cost 18 MiB and most of a second, and drop fields they don't know.
Its `ApiClient` would add a third to the CPU time of each request.
"""

import http.client
import ipaddress
import json
import os
import re
import ssl
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode, urlsplit

import urllib3
from kubernetes.client import Configuration
from kubernetes.client.rest import RESTClientObject
from kubernetes.config import ConfigException, incluster_config, kube_config

from common.kube import credentials, kubeconfig
from common.kube.credentials import Impersonation
from common.kube.errors import Unavailable
from common.runtime.clock import Clock
from common.runtime.errors import UsageError
from common.runtime.frozen import frozen

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
CONNECT_TIMEOUT = 5.0
RELOAD_INTERVAL = 1.0  # Credentials are read again at most this often, so that an exec plugin is not run in a loop.


@contextmanager
def _network(server: str) -> Iterator[None]:
    try:
        yield
    except (urllib3.exceptions.HTTPError, http.client.HTTPException, ConfigException, OSError) as error:
        raise Unavailable(f"no answer from {server}: {' '.join(str(error).split())}") from None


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
            return  # The response has ended by itself.


@frozen(kw_only=True)
class _Connection:
    settings: Any  # the library's, which renews the token
    pools: urllib3.PoolManager
    server: str
    context: str  # This is empty for the pod's service account.
    namespace: str
    headers: Sequence[tuple[str, str]]
    expiry: datetime | None


class Transport:
    """Takes its credentials from `kubeconfig`, or else from $KUBECONFIG.

    With neither, a daemon takes its pod's service account, and ~/.kube/config outside a pod. With `like_kubectl`,
    ~/.kube/config comes first, and the service account is used only if no kubeconfig chooses a context.
    """

    def __init__(
        self,
        agent: str,
        clock: Clock,
        kubeconfig: str = "",
        context: str = "",
        server: str = "",
        *,
        like_kubectl: bool = False,
        impersonation: Impersonation | None = None,
    ) -> None:
        self._agent = agent
        self._clock = clock
        self._kubeconfig = kubeconfig
        self._server = (server if "://" in server or not server else f"https://{server}").rstrip("/")
        self._like_kubectl = like_kubectl
        self._impersonation = impersonation or Impersonation()
        self._lock = threading.Lock()
        self._connection = self._connect(context)
        self._loaded = clock.monotonic()
        self.server = self._connection.server
        self.context = self._connection.context
        self.namespace = self._connection.namespace

    def send(
        self, method: str, path: str, query: Mapping[str, str], headers: Mapping[str, str], body: Any, timeout: float
    ) -> Response:
        if (expiry := self._connection.expiry) and expiry <= self._clock.now():
            self.reload_credentials()
        connection = self._connection
        url = f"{self.server}{path}?{urlencode(query, quote_via=quote)}" if query else self.server + path
        with _network(self.server):
            all_headers = urllib3.HTTPHeaderDict([*headers.items(), ("User-Agent", self._agent), *connection.headers])
            if token := connection.settings.get_api_key_with_prefix("BearerToken", alias="authorization"):
                all_headers["Authorization"] = token
            try:
                reply = connection.pools.urlopen(
                    method,
                    url,
                    redirect=False,
                    headers=all_headers,
                    body=None if body is None else json.dumps(body).encode(),
                    timeout=urllib3.Timeout(connect=min(timeout, CONNECT_TIMEOUT), read=timeout),
                    preload_content=False,
                )
            except urllib3.exceptions.SSLError:
                self.reload_credentials()  # The cluster's CA may have been rotated.
                raise
            except ValueError:
                # The HTTP library's message would quote the header, and so the token.
                raise Unavailable(f"cannot make a request to {self.server}; check that address and the token") from None
        return Response(reply, self.server)

    def reload_credentials(self) -> bool:
        """Reads the credentials again. Returns False if that brought nothing to try.

        Someone may have switched or edited the kubeconfig meanwhile, and that must not move us to another cluster.
        """
        with self._lock:
            if self._clock.monotonic() - self._loaded < RELOAD_INTERVAL:
                return False
            self._loaded = self._clock.monotonic()
            try:
                connection = self._connect(self.context)
            except UsageError:
                return False
            if (connection.server, connection.context) != (self.server, self.context):
                return False
            self._connection = connection
            return True

    def _connect(self, context_name: str) -> _Connection:
        in_pod = "KUBERNETES_SERVICE_HOST" in os.environ
        named = self._kubeconfig or os.environ.get("KUBECONFIG") or context_name
        files = kubeconfig.files(self._kubeconfig) if named or self._like_kubectl or not in_pod else []
        source = f"kubeconfig {os.pathsep.join(map(str, files))}"
        try:
            if self._kubeconfig and not files[0].exists():
                raise ValueError("there is no such file")
            if context := kubeconfig.load(files, context_name):
                return self._from_context(context)
            if files and not (self._like_kubectl and _has_service_account()):
                raise ValueError(
                    "it has no current context" if any(map(Path.exists, files)) else "there is no such file"
                )
            source = "the pod's service account"
            return self._from_service_account()
        except (ConfigException, OSError, ValueError) as error:
            cause = " ".join(str(error).split())
        except (TypeError, KeyError, AttributeError):
            cause = "a setting is missing or has the wrong type"
        raise UsageError(f"cannot use {source}: {cause}; correct that, or choose another with --kubeconfig")

    def _from_service_account(self) -> _Connection:
        settings = Configuration()
        incluster_config.load_incluster_config(settings)
        return _Connection(
            settings=settings,
            pools=self._pools(settings, ""),
            server=self._server or settings.host,
            context="",
            namespace=self._pod_namespace(),
            headers=self._impersonation.headers({}),
            expiry=None,
        )

    def _from_context(self, context: kubeconfig.Context) -> _Connection:
        cluster = context.cluster
        if "://" not in (server := self._server or cluster["server"]):
            server = f"http://{server}"
        # As with kubectl, an address with no scheme is plain HTTP, and no credential is sent over that.
        user, expiry = credentials.resolve(context.user, cluster) if server.startswith("https://") else ({}, None)
        only_this = {
            "current-context": "it",
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
            "clusters": [{"name": "it", "cluster": cluster | {"server": server}}],
            "users": [{"name": "it", "user": user}],
        }
        settings = Configuration()
        kube_config.KubeConfigLoader(only_this).load_and_set(settings)
        in_pod = self._like_kubectl and _has_service_account()
        return _Connection(
            settings=settings,
            pools=self._pools(settings, cluster.get("proxy-url", "")),
            server=server.rstrip("/"),
            context=context.name,
            namespace=context.namespace or (self._pod_namespace() if in_pod else "default"),
            headers=self._impersonation.headers(context.user),
            expiry=expiry,
        )

    def _pod_namespace(self) -> str:
        if self._like_kubectl and (namespace := os.environ.get("POD_NAMESPACE")):
            return namespace
        file = SERVICE_ACCOUNT / "namespace"
        return (file.read_text().strip() if file.exists() else "") or "default"

    def _pools(self, settings: Any, proxy_url: str) -> urllib3.PoolManager:
        if self._server:
            settings.host = self._server
        if proxy_url:
            settings.no_proxy = ""  # NO_PROXY applies only to a proxy that the environment names.
        elif _is_loopback(settings.host):
            settings.proxy = None
        # With "socks5h" the proxy resolves the server's name, as it does for kubectl. Setting the proxy also stops the
        # library from looking it up in the environment for each request.
        settings.proxy = settings.proxy and re.sub("^socks5://", "socks5h://", settings.proxy)
        settings.retries = False  # By default the library would send a stalled write again.
        settings.keep_alive = True
        settings.connection_pool_maxsize = 32
        try:
            pools: urllib3.PoolManager = RESTClientObject(settings).pool_manager
        except (ValueError, urllib3.exceptions.HTTPError):
            # The library's message would quote the address, which may hold a password.
            raise ValueError("the proxy's address does not start with http://, https:// or socks5://") from None
        if settings.host.startswith("https://"):
            pools.connection_pool_kw.update(ssl_context=_tls(settings), ca_certs=None, cert_file=None, key_file=None)
        return pools


def _tls(settings: Any) -> ssl.SSLContext:
    """Verifies a server as Go does.

    From Python 3.13 on, urllib3's own context insists on extensions that many cluster CAs lack. Before that, it does
    not accept an intermediate CA as the anchor.
    """
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags = ssl.VERIFY_X509_TRUSTED_FIRST | ssl.VERIFY_X509_PARTIAL_CHAIN
    context.hostname_checks_common_name = False
    if not settings.verify_ssl:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        urllib3.disable_warnings(urllib3.exceptions.InsecureRequestWarning)
    elif settings.ssl_ca_cert:
        context.load_verify_locations(settings.ssl_ca_cert)
    else:
        context.load_default_certs()
    if settings.cert_file:
        context.load_cert_chain(settings.cert_file, settings.key_file, password="")
    return context


def _has_service_account() -> bool:
    address = os.environ.get("KUBERNETES_SERVICE_HOST") and os.environ.get("KUBERNETES_SERVICE_PORT")
    return bool(address) and (SERVICE_ACCOUNT / "token").is_file()


def _is_loopback(server: str) -> bool:
    host = urlsplit(server).hostname or ""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
