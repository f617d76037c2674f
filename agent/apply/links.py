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
            current = os.readlink(link.path) if os.path.islink(link.path) else ""
            if current == link.target:
                continue
            if current:
                os.unlink(link.path)
            if link.target:
                os.symlink(link.target, link.path)
        except OSError as error:
            problems.append(f"cannot link {host_path}: {error.strerror}; a deviceSelector needs to write its folder")
            continue
        changed = True
        if (link.target or current).startswith(f"{MAPPER}/{MAPPING_PREFIX}"):
            log.info("linked a slice" if link.target else "removed the link to a slice", link=host_path)
        elif not link.target:
            log.warning(
                "a selected disk is gone or given up, so its link is removed", link=host_path, disk=link.identity
            )
        elif "/by-id/" in link.target:
            log.info("linked a disk", link=host_path, target=link.target)
        else:
            log.warning(
                "linked a disk by its slot or kernel name, which may come to be another's",
                link=host_path,
                target=link.target,
            )
    return changed, problems
