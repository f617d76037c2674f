"""Which of a LocalDrive's specs are believed. The API can show the past, and then the ledger outranks it."""

from dataclasses import replace

from agent.model.drive import DriveRecord
from common.contract.drive import DriveSpec, LocalDrive


def take_in(record: DriveRecord, found: LocalDrive, attached: bool, new_token: str) -> DriveRecord:
    """The record after seeing that object. If their specs then differ, the object's is to be put right."""
    answered = found.status.observed_generation == found.generation  # so it is the present, or from a backup
    if found.uid == record.uid and found.generation > record.generation and not answered:
        record = _after_edit(record, found.spec, attached, new_token)
    elif not record.uid:
        # The ledger knows nothing, as after a reinstall. The token is new, so no earlier request to erase counts.
        record = replace(record, spec=found.spec, erasure=found.status.erasure if found.spec.retire else None)
    elif not answered:
        record = replace(record, spec=_more_cautious(record, found.spec))
    return replace(record, uid=found.uid, generation=found.generation)


def _after_edit(record: DriveRecord, spec: DriveSpec, attached: bool, new_token: str) -> DriveRecord:
    if spec.out_of_service or (spec.forget and not attached):
        return replace(record, spec=spec)
    # It goes into service, and the media errors that it has by now are accepted.
    accepted = None if record.out_of_service else record.media_errors
    return replace(record, spec=spec, token=new_token, erasure=None, erasing_whole=False, media_errors=accepted)


def _more_cautious(record: DriveRecord, spec: DriveSpec) -> DriveSpec:
    """For a spec that may be older or newer than the ledger's. It can take a drive out of service, and no more."""
    return replace(
        record.spec, cordoned=record.spec.cordoned or spec.cordoned, retire=record.spec.retire or spec.retire
    )
