"""A drive: the hardware that a volume is on, or what the kernel shows as such."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class Drive:
    kind: str = ""  # nvme, scsi, virtio, loop, md, dm and so on, or the type of a filesystem that has no device
    model: str = ""
    vendor: str = ""
    serial: str = ""
    rotational: bool | None = None
