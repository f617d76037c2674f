"""Set-ups that work, but probably not as the operator meant."""

from collections.abc import Collection, Iterator

from agent.config.model import ClassSettings
from agent.host.mounts import Mount
from agent.model.cleaners import FSCLEAN, BuiltIn
from agent.model.volume import BLOCK, FILESYSTEM, Volume


def notices_for(name: str, settings: ClassSettings, mount: Mount | None, volumes: Collection[Volume]) -> list[str]:
    """For one discovery folder. `mount` is the one that is mounted on it, if any."""
    found = [*(_about_mount(settings, mount, volumes) if mount else ()), *_about_cleaners(settings, volumes)]
    return [f'class "{name}": {notice}' for notice in found]


def _about_mount(settings: ClassSettings, mount: Mount, volumes: Collection[Volume]) -> Iterator[str]:
    if mount.root == "/" and mount.source.startswith("/dev/") and not volumes:
        fix = f"mount it one level down, such as {settings.host_dir}/disk0"
        yield f"hostDir {settings.host_dir} is itself the mounted disk; {fix}"
    if not mount.propagates and settings.volume_mode == FILESYSTEM:
        fix = "set mountPropagation: HostToContainer on its volumeMount"
        yield f"mount propagation is off for {settings.folder}, so new mounts stay unseen; {fix}"


def _about_cleaners(settings: ClassSettings, volumes: Collection[Volume]) -> Iterator[str]:
    for_devices, for_mounts = settings.block_cleaner_command, settings.filesystem_cleaner_command
    kinds = {volume.kind for volume in volumes}
    if for_devices and not for_mounts and FILESYSTEM in kinds:
        yield (
            f"blockCleanerCommand does not apply to the mounts in {settings.host_dir}, whose files are only deleted; "
            "link the devices instead, or set filesystemCleanerCommand"
        )
    if for_mounts and not for_devices and BLOCK in kinds:
        yield (
            f"filesystemCleanerCommand does not apply to the devices in {settings.host_dir}, which get the default "
            "wipe; set blockCleanerCommand"
        )
    if settings.wipe_rate and FILESYSTEM in kinds:
        yield f"wipeRate does not slow the wipes of the mounts in {settings.host_dir}; link the devices instead"
    if settings.wipe_rate and for_devices and not BuiltIn.parse(for_devices):
        yield "wipeRate does not slow your own blockCleanerCommand; have that limit itself, or use a built-in cleaner"
    if for_devices and BuiltIn.parse(for_devices) == BuiltIn(FSCLEAN):
        yield f"{FSCLEAN} cannot clean a device, so those wipes would fail; move it to filesystemCleanerCommand"
    if for_mounts and (cleaner := BuiltIn.parse(for_mounts)) and cleaner.name != FSCLEAN:
        yield f"{cleaner.name} cannot clean a mount, so those wipes would fail; move it to blockCleanerCommand"
