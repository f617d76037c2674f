"""NVMe admin commands, sent by ioctl to an open namespace. The numbers are those of the NVMe base specification."""

import ctypes
import fcntl
import struct

_NAMESPACE_ID, _ADMIN_COMMAND = 0x4E40, 0xC0484E41
_COMMAND = struct.Struct("=B3xI16xQ4xII20xI4x")  # of struct nvme_passthru_cmd: opcode, nsid, buffer, cdw10, timeout
_GET_LOG, _IDENTIFY = 0x02, 0x06
ALL_NAMESPACES = 0xFFFFFFFF


class Rejected(OSError):
    """The drive answered a command with an error status."""


class Nvme:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def namespace(self) -> int:
        return fcntl.ioctl(self._descriptor, _NAMESPACE_ID)

    def command(self, opcode: int, namespace: int, dword10: int, length: int = 0, timeout: float = 0) -> bytes:
        """Returns the `length` bytes that the drive answers with. With no `timeout`, the kernel's own applies."""
        answer = ctypes.create_string_buffer(length)
        address = ctypes.addressof(answer) if length else 0
        request = bytearray(_COMMAND.pack(opcode, namespace, address, length, dword10, int(timeout * 1000)))
        if status := fcntl.ioctl(self._descriptor, _ADMIN_COMMAND, request):
            raise Rejected(0, f"the drive answered the NVMe command {opcode:#04x} with the status {status:#x}")
        return answer.raw

    def identify(self, structure: int, namespace: int = 0) -> bytes:
        return self.command(_IDENTIFY, namespace, structure, 4096)

    def log(self, page: int) -> bytes:
        """Its first 512 bytes."""
        return self.command(_GET_LOG, ALL_NAMESPACES, page | (512 // 4 - 1) << 16, 512)
