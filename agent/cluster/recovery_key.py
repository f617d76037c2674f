"""The Secret with the key that opens every encrypted volume of this namespace's agents, should a node lose its own."""

import base64
import secrets
from contextlib import suppress

from common.kube.api import Api
from common.kube.errors import ApiError, Conflict
from common.kube.resources import SECRETS

NAME = "local-volume-provisioner-recovery-key"
SHORTEST = 32  # in bytes. Its key slot has no slow derivation, so it must be beyond guessing


class NoRecoveryKey(Exception):
    """The text names the cause and the way out."""


class RecoveryKey:
    """The agent creates the Secret but never changes it. It has no ownerReference, so it survives an uninstall."""

    def __init__(self, api: Api, namespace: str) -> None:
        self.where = f"the Secret {namespace}/{NAME}"
        self._api = api
        self._namespace = namespace

    def read(self, create: bool) -> bytes:
        try:
            if (secret := self._api.get(SECRETS, NAME, self._namespace)) is None and create:
                with suppress(Conflict):  # another node was first
                    self._create()
                secret = self._api.get(SECRETS, NAME, self._namespace)
        except ApiError as error:
            raise NoRecoveryKey(str(error)) from None
        if secret is None:
            raise NoRecoveryKey(f"{self.where} does not exist; restore it from a backup")
        if len(key := base64.b64decode(secret.get("data", {}).get("key", ""))) < SHORTEST:
            raise NoRecoveryKey(f'{self.where} has no "key" of at least {SHORTEST} bytes; restore it, or delete it')
        return key

    def _create(self) -> None:
        body = {"metadata": {"name": NAME}, "immutable": True, "stringData": {"key": secrets.token_hex(32)}}
        self._api.create(SECRETS, {"apiVersion": "v1", "kind": "Secret", **body}, self._namespace)
