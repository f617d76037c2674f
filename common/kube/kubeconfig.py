"""Finds and merges kubeconfig files, and picks a context, by kubectl's rules.

The `kubernetes` package has a merger too, but it takes the last `current-context` where kubectl takes the first, and it
refuses an empty file. Mistakes raise ValueError, with a text that quotes no credential.
"""

import os
from collections.abc import Sequence
from pathlib import Path

import yaml

from common.kube.documents import Json
from common.runtime.frozen import frozen

_SECTIONS = {"clusters": "cluster", "users": "user", "contexts": "context"}
_FILE_KEYS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")


@frozen(kw_only=True)
class Context:
    """The paths in `cluster` and `user` are absolute, and keys with empty values are left out."""

    name: str
    namespace: str
    cluster: Json
    user: Json


def files(explicit: str) -> list[Path]:
    """The one that a flag names, or else those in $KUBECONFIG, or else ~/.kube/config."""
    if explicit:
        return [Path(os.path.expanduser(explicit))]
    if listed := os.environ.get("KUBECONFIG"):
        return [Path(os.path.expanduser(name)) for name in listed.split(os.pathsep) if name]
    return [Path(os.path.expanduser("~/.kube/config"))]


def load(paths: Sequence[Path], context: str) -> Context | None:
    """Returns None if no context is chosen. The first file that sets a name or the current context wins."""
    merged: dict[str, dict[str, Json]] = {section: {} for section in _SECTIONS}
    for path in paths:
        document = _read(path)
        context = context or document.get("current-context") or ""
        for section in _SECTIONS:
            merged[section] = _entries(document, section, path) | merged[section]
    if not context:
        return None

    def find(section: str, name: str) -> Json:
        if name not in merged[section]:
            raise ValueError(f'it has no {_SECTIONS[section]} "{name}"')
        return merged[section][name]

    chosen = find("contexts", context)
    cluster = find("clusters", chosen.get("cluster", ""))
    if "server" not in cluster:
        raise ValueError(f'the cluster of the context "{context}" has no server')
    user = find("users", chosen["user"]) if "user" in chosen else {}
    return Context(name=context, namespace=str(chosen.get("namespace", "")), cluster=cluster, user=user)


def _read(path: Path) -> Json:
    try:
        document = next(yaml.safe_load_all(path.read_bytes()), None) or {}
    except FileNotFoundError:
        return {}
    except (yaml.YAMLError, RecursionError):
        # The parser's own message quotes the line, which may hold a token.
        raise ValueError(f"{path} is not valid YAML") from None
    if not isinstance(document, dict):
        raise ValueError(f"{path} is not a kubeconfig")
    return document


def _entries(document: Json, section: str, path: Path) -> dict[str, Json]:
    entries: dict[str, Json] = {}
    folder = path.absolute().parent
    for entry in document.get(section) or ():
        if (name := entry.get("name") or "") in entries:
            raise ValueError(f'{path} has two {section} named "{name}"')
        settings = {key: value for key, value in (entry.get(_SECTIONS[section]) or {}).items() if value}
        settings |= {key: str(folder / settings[key]) for key in _FILE_KEYS if key in settings}
        # A command with no folder in it is looked up on the PATH.
        if os.path.dirname(command := settings.get("exec", {}).get("command", "")):
            settings["exec"] = settings["exec"] | {"command": str(folder / command)}
        entries[name] = settings
    return entries
