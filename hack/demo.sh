#!/usr/bin/env bash
# Both programs on a throwaway control plane, with throwaway disks. --keep leaves it all running.
set -euo pipefail
# shellcheck source=hack/env.sh
source "$(dirname "$0")/env.sh"

need openssl:openssl setpriv:util-linux mount:mount
((EUID)) || need mkfs.ext4:e2fsprogs
need_tools etcd kube-apiserver kube-controller-manager kubectl
exec python -m lab.demo "$@"
