"""The image's /scripts/*.sh, for cleaners that call one of them as a step of their own."""

import os
import sys

from agent.host.contents import DIRECT
from agent.host.disk import FILESYSTEM, NotAVolume
from agent.host.identify import open_disk
from agent.wipe import builtin
from agent.wipe.builtin import BuiltIn
from agent.wipe.order import WipeError
from agent.wipe.perform import wipe_disk


def main(arguments: list[str]) -> int:
    name = arguments[0] if arguments else ""
    variable = "LOCAL_PV_FILESYSTEM" if name == builtin.FILESYSTEM else "LOCAL_PV_BLKDEVICE"
    path = os.environ.get(variable, "")
    try:
        cleaner = BuiltIn.parse([builtin.FOLDER + name, *arguments[1:]])
        if cleaner is None or not path or {"-h", "--help"} & set(arguments):
            raise ValueError(f"usage: {variable}=PATH {name or 'SCRIPT'} [passes]; it destroys what is on PATH")
        with open_disk(path.rstrip("/") or "/", os.O_RDWR | os.O_EXCL | DIRECT) as (descriptor, disk):
            if (disk.kind == FILESYSTEM) != (name == builtin.FILESYSTEM) or os.path.realpath(path) == "/":
                raise ValueError(f"{path} is not {'a volume mount' if name == builtin.FILESYSTEM else 'a device'}")
            print(f"{path}: {wipe_disk(descriptor, disk, cleaner, lambda progress: None)}")
    except (ValueError, OSError, NotAVolume, WipeError) as error:
        print(f"{name}: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
