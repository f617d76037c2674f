"""The image's /scripts/*.sh, for cleaners that call one of them as a step of their own."""

import os
import sys

from agent.destroy.attempt import wipe_volume
from agent.host.contents import DIRECT
from agent.host.identify import open_volume
from agent.model.volume import FILESYSTEM, NotAVolume
from agent.model.wipe import FOLDER, FSCLEAN, BuiltIn, WipeError


def main(arguments: list[str]) -> int:
    name = arguments[0] if arguments else ""
    variable = "LOCAL_PV_FILESYSTEM" if name == FSCLEAN else "LOCAL_PV_BLKDEVICE"
    path = os.environ.get(variable, "")
    try:
        cleaner = BuiltIn.parse([FOLDER + name, *arguments[1:]])
        if cleaner is None or not path or {"-h", "--help"} & set(arguments):
            raise ValueError(f"usage: {variable}=PATH {name or 'SCRIPT'} [passes]; it destroys what is on PATH")
        with open_volume(path.rstrip("/") or "/", os.O_RDWR | os.O_EXCL | DIRECT) as (descriptor, volume):
            if (volume.kind == FILESYSTEM) != (name == FSCLEAN) or os.path.realpath(path) == "/":
                raise ValueError(f"{path} is not {'a volume mount' if name == FSCLEAN else 'a device'}")
            print(f"{path}: {wipe_volume(descriptor, volume, cleaner, lambda progress: None)}")
    except (ValueError, OSError, NotAVolume, WipeError) as error:
        print(f"{name}: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
