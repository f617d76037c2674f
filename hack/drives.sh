#!/usr/bin/env bash
# Runs tests/drives: the checkout's agent in a QEMU guest with Debian's kernel, udev and emulated drives.
# Arguments go to pytest. The guest is emulated in software, so the machine needs no virtualisation.
set -euo pipefail
# shellcheck source=hack/env.sh
source "$(dirname "$0")/env.sh"

((EUID == 0)) || die "the guest's image is built in a chroot, so run this as root"
need_guest
need openssl:openssl setpriv:util-linux
need_tools etcd kube-apiserver kube-controller-manager

# The tests of one file run together, within the time of the first.
exec pytest -o testpaths=tests/drives --timeout=1800 "$@"
