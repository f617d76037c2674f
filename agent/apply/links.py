"""Makes the links that a selection asks for."""

import os
from collections.abc import Mapping

import structlog

from agent.host.selection.selector import Link
from agent.model.group import MAPPER, MAPPING_PREFIX

log = structlog.get_logger()


def make_links(links: Mapping[str, Link]) -> tuple[bool, list[str]]:
    """Whether anything changed, and what went wrong. Only a symbolic link is ever removed."""
    changed, problems = False, []
    for host_path, link in links.items():
        try:
            if link.via:
                os.makedirs(os.path.dirname(link.via), exist_ok=True)
            moved = bool(link.via) and _point(link.via, link.target) != link.target
            if (current := _point(link.path, link.via or link.target)) == (link.via or link.target) and not moved:
                continue
        except OSError as error:
            needs = "a deviceSelector needs to write its folder" + (" and /dev" if link.via else "")
            problems.append(f"cannot link {host_path}: {error.strerror}; {needs}")
            continue
        changed = True
        if (link.target or current).startswith(f"{MAPPER}/{MAPPING_PREFIX}"):
            log.info("linked a slice" if link.target else "removed the link to a slice", link=host_path)
        elif not link.target:
            log.warning(
                "a selected disk is gone or given up, so its link is removed", link=host_path, disk=link.identity
            )
        else:
            log.info("linked a disk", link=host_path, target=link.target)
    return changed, problems


def _point(path: str, target: str) -> str:
    """Returns where the link led before. With no target, it is removed."""
    current = os.readlink(path) if os.path.islink(path) else ""
    if current and current != target:
        os.unlink(path)
    if target and current != target:
        os.symlink(target, path)
    return current
