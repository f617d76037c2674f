#!/usr/bin/env bash
# Follows the README from helm install to a pod that writes, on a real kubelet in a QEMU guest with raw NVMe drives.
# Arguments go to pytest. It is too slow for CI.
set -euo pipefail
# shellcheck source=hack/env.sh
source "$(dirname "$0")/env.sh"

((EUID == 0)) || die "the images are built in a chroot, so run this as root"
need_guest
need buildah:buildah ip:iproute2 openssl:openssl setpriv:util-linux
need_tools etcd kube-apiserver kube-controller-manager kube-scheduler kubelet kubectl helm
exec pytest -o testpaths=tests/raw_to_pod --timeout=3000 "$@"
