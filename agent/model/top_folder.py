"""What a tenant can change about a filesystem's top folder, which a wipe does not remove."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class TopFolder:
    """The defaults are what mkfs gives."""

    owner: int = 0
    group: int = 0
    mode: int = 0o755
    access_acl: str = ""  # in hex, as the kernel stores it
    default_acl: str = ""
    flags: int = 0  # those of chattr
    project: str = ""  # the project ID and the extent hints, in hex. If they are not known, they are left alone
    lost_found: bool = False
