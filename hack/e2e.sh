#!/usr/bin/env bash
# Builds both images, starts two real kubelets in private namespaces, and runs tests/e2e on the shipped chart.
# Arguments go to pytest. BASE_IMAGE names a base to pull, in place of the stand-in that is made from Debian's packages.
set -euo pipefail
# shellcheck source=hack/env.sh
source "$(dirname "$0")/env.sh"

((EUID == 0)) || die "the nodes need cgroups and loop devices, so run this as root"
need buildah:buildah mmdebstrap:mmdebstrap \
  containerd:containerd runc:runc /usr/lib/cni/bridge:containernetworking-plugins ip:iproute2 \
  mkfs.ext4:e2fsprogs openssl:openssl setpriv:util-linux
need_tools etcd kube-apiserver kube-controller-manager kube-scheduler kubelet kubectl helm prometheus

# The first test's time includes the builds.
exec pytest -o testpaths=tests/e2e --timeout=1200 "$@"
