#!/usr/bin/env bash
# Runs tests/raw_to_pod: from raw NVMe drives to pods that write, on a real kubelet in a QEMU guest.
# Arguments go to pytest.
set -euo pipefail
# shellcheck source=hack/env.sh
source "$(dirname "$0")/env.sh"

((EUID == 0)) || die "the images are built in a chroot, so run this as root"
need_guest
need buildah:buildah ip:iproute2 openssl:openssl setpriv:util-linux
need_tools etcd kube-apiserver kube-controller-manager kube-scheduler kubelet kubectl helm
# Each test moves its process into a private network for good, so each needs a worker of its own.
exec pytest -n 2 --dist loadfile -o testpaths=tests/raw_to_pod --timeout=3000 "$@"
