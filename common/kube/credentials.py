"""Turns a kubeconfig's user into what is sent with each request, by kubectl's rules."""

from datetime import datetime
from pathlib import Path
from urllib.parse import quote

from common.kube import credential_plugin
from common.kube.documents import Json
from common.runtime.frozen import frozen

# kubectl does not run the credential plugin of a user that has one of these.
_GIVEN = ("token", "username", "client-certificate", "client-certificate-data")


@frozen(kw_only=True)
class Impersonation:
    """The flags --as, --as-uid and --as-group. Each one that is given replaces the kubeconfig's setting."""

    user: str = ""
    uid: str = ""
    groups: tuple[str, ...] = ()

    def headers(self, configured: Json) -> list[tuple[str, str]]:
        user, uid = self.user or configured.get("as"), self.uid or configured.get("as-uid")
        headers = [("Impersonate-Uid", uid)] if uid else []
        headers += [("Impersonate-Group", group) for group in self.groups or configured.get("as-groups", ())]
        for key, values in configured.get("as-user-extra", {}).items():
            headers += [(f"Impersonate-Extra-{quote(key, safe='')}", value) for value in values]
        if headers and not user:
            raise ValueError("a group or UID to act as needs a user as well, such as --as=NAME")
        headers += [("Impersonate-User", user)] if user else []
        if not all(value.isprintable() for _, value in headers):
            raise ValueError("a name to act as has a control character")
        # HTTP libraries write headers as Latin-1, and the server reads them as UTF-8.
        return [(name, value.encode().decode("latin-1")) for name, value in headers]


def resolve(user: Json, cluster: Json) -> tuple[Json, datetime | None]:
    """Returns the user with its token file read and its credential plugin run, and the time when that expires."""
    resolved, expiry = {key: value for key, value in user.items() if key not in ("tokenFile", "exec")}, None
    if "tokenFile" in user and ("token" not in user or Path(user["tokenFile"]).exists()):
        resolved["token"] = Path(user["tokenFile"]).read_text(errors="replace").strip()
        if not resolved["token"]:
            raise ValueError(f"its token file {user['tokenFile']} is empty")
    if "exec" in user and not any(key in resolved for key in _GIVEN):
        issued, expiry = credential_plugin.run(user["exec"], cluster)
        resolved |= issued
    if not ((token := resolved.get("token", "")).isascii() and token.isprintable()):
        raise ValueError("its token has a line break or another character that no token has")
    return resolved, expiry
