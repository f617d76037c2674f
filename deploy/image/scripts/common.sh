# shellcheck shell=sh
# For custom cleaners to source. The names are those that cleaners written for local-static-provisioner call.

errorExit() {
  printf '%s\n' "$*" >&2
  exit 1
}

validateBlockDevice() {
  [ -b "${LOCAL_PV_BLKDEVICE-}" ] ||
    errorExit "LOCAL_PV_BLKDEVICE is \"${LOCAL_PV_BLKDEVICE-}\", which is no block device; use this cleaner for devices"
}

validateFilesystem() {
  [ -d "${LOCAL_PV_FILESYSTEM-}" ] ||
    errorExit "LOCAL_PV_FILESYSTEM is \"${LOCAL_PV_FILESYSTEM-}\", which is no folder; use this cleaner for mounts"
}
