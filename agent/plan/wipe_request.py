"""What exactly a step's wipe is to do."""

from dataclasses import replace

from agent.model.top_folder import TopFolder
from agent.model.volume import BLOCK, Volume
from agent.model.wipe import WipeRequest
from agent.plan.actions import Step


def wipe_request(step: Step) -> WipeRequest:
    facts, record = step.facts, step.record
    assert facts.entry and facts.volume and record and record.claim
    settings, is_device = facts.settings, facts.volume.kind == BLOCK
    top_folder = replace(
        record.top_folder or _as_made(facts.volume), **settings.top_folder.model_dump(exclude_none=True)
    )
    return WipeRequest(
        pv_name=record.pv_name,
        pv_uid=record.pv_uid,
        claim=record.claim,
        earlier_claims=tuple(claim for claim in record.claims if claim != record.claim),
        identity=facts.volume.identity,
        marks=facts.volume.marks,
        kind=facts.volume.kind,
        folder=settings.folder,
        path=facts.entry.path,
        host_path=facts.path,
        command=settings.block_cleaner_command if is_device else settings.filesystem_cleaner_command,
        top_folder=None if is_device else top_folder,
        timeout=settings.wipe_timeout,
        rate=settings.wipe_rate,
        pv_deleted=facts.pv is None,
        shared=settings.shared,
        size=facts.volume.size,
        slice=facts.entry.prepared.slice if facts.entry.prepared else None,
    )


def _as_made(volume: Volume) -> TopFolder:
    """For a volume that was never seen blank: what mkfs or mount gives a filesystem, or mkdir a folder."""
    whole = volume.root == "/"
    if whole and volume.filesystem.startswith("tmpfs:"):
        return TopFolder(mode=0o1777)
    return TopFolder(lost_found=whole and volume.filesystem.startswith("ext:"))
