"""The kinds of drive that the guest can have. Change a drive's fields only while it is pulled or the guest is off."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from common.kube.documents import Json
from lab.guest.medium import Medium


@dataclass(eq=False)
class Drive(ABC):
    medium: Medium
    slot: int  # The PCI slot of the drive or its controller. The guest probes the slots in order.
    serial: str = ""

    @property
    def name(self) -> str:
        """QEMU's ID for the device."""
        return f"slot{self.slot}"

    @property
    def path(self) -> str:
        """The name that udev gives to the place where it sits."""
        return f"/dev/disk/by-path/pci-0000:00:{self.slot:02x}.0"

    def media(self) -> dict[str, Medium]:
        """By the names that `devices` uses for them."""
        return {f"{self.name}-medium": self.medium}

    @abstractmethod
    def devices(self) -> list[Json]:
        """QEMU's description of it."""

    def _device(self, driver: str, **properties: object) -> Json:
        given = {key: value for key, value in properties.items() if value}
        return {"driver": driver, "id": self.name, **given} | ({"serial": self.serial} if self.serial else {})


@dataclass(eq=False)
class Virtio(Drive):
    discards: bool = True  # Otherwise it offers neither discard nor write-zeroes.

    def devices(self) -> list[Json]:
        device = self._device("virtio-blk-pci", addr=f"{self.slot:x}", drive=f"{self.name}-medium")
        return [device if self.discards else device | {"discard": False, "write-zeroes": False}]


@dataclass(eq=False)
class Scsi(Drive):
    """Two of these with the same medium and WWN are two paths to one disk. A controller is added only at a boot."""

    target: int = 0
    wwn: int = 0
    sector_sizes: tuple[int, int] = (512, 512)  # The logical one, and the physical one.

    @property
    def name(self) -> str:
        return f"slot{self.slot}-target{self.target}"

    @property
    def path(self) -> str:
        return f"{super().path}-scsi-0:0:{self.target}:0"

    def devices(self) -> list[Json]:
        disk = self._device("scsi-hd", bus=f"scsi{self.slot}.0", drive=f"{self.name}-medium", wwn=self.wwn)
        logical, physical = self.sector_sizes
        return [disk | {"scsi-id": self.target, "logical_block_size": logical, "physical_block_size": physical}]


def scsi_controller(slot: int) -> Json:
    return {"driver": "virtio-scsi-pci", "id": f"scsi{slot}", "addr": f"{slot:x}"}


@dataclass(eq=False)
class Nvme(Drive):
    """It needs a serial. One with an EUI or several namespaces can be pulled at any time, but plugged only while off.

    That is because QEMU cannot add a namespace to a running machine.
    """

    eui: int = 0  # The first namespace's.
    more_namespaces: list[Medium] = field(default_factory=list)

    @property
    def path(self) -> str:
        return self.namespace_path(1)

    def namespace_path(self, number: int) -> str:
        return f"{super().path}-nvme-{number}"

    def media(self) -> dict[str, Medium]:
        return {f"{self.name}-ns{n}": medium for n, medium in enumerate([self.medium, *self.more_namespaces], 1)}

    def devices(self) -> list[Json]:
        # The guest's init has the kernel believe the EUIs of a controller with Intel's PCI ID.
        controller = self._device("nvme", addr=f"{self.slot:x}") | {"use-intel-id": True, "max_ioqpairs": 2}
        if not self.eui and not self.more_namespaces:
            return [controller | {"drive": f"{self.name}-ns1"}]
        namespaces: list[Json] = [
            {"driver": "nvme-ns", "bus": self.name, "drive": name, "nsid": number, "eui64-default": False}
            for number, name in enumerate(self.media(), 1)
        ]
        return [controller, namespaces[0] | {"eui64": self.eui}, *namespaces[1:]]
