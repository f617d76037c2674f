#!/usr/bin/env bash
# Cycles volumes with canary data while the agent, the API server, etcd and a webhook misbehave. See --help.
set -euo pipefail
# shellcheck source=hack/env.sh
source "$(dirname "$0")/env.sh"

((EUID == 0)) || die "the soak attaches loop devices, so run it as root"
need openssl:openssl setpriv:util-linux mkfs.ext4:e2fsprogs
need_tools etcd kube-apiserver kube-controller-manager
exec python -m lab.soak "$@"
