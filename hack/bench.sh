#!/usr/bin/env bash
# Measures any pair of agent and controller on a real control plane, beside each floor. See --help.
set -euo pipefail
# shellcheck source=hack/env.sh
source "$(dirname "$0")/env.sh"

((EUID == 0)) || die "the benchmarks attach loop devices, so run them as root"
need openssl:openssl setpriv:util-linux mkfs.ext4:e2fsprogs fio:fio
need_tools etcd kube-apiserver kube-controller-manager kube-scheduler
[[ $* == *--only* && ! $* =~ encrypted|first|provision|neighbour|io ]] || need_guest
if [[ $* != *--only* || $* == *move* ]]; then
  need buildah:buildah mmdebstrap:mmdebstrap containerd:containerd runc:runc \
    /usr/lib/cni/bridge:containernetworking-plugins ip:iproute2
  need_tools kubelet kubectl helm
fi

# Measure what users install: compiled, and without the development packages, which structlog would import.
installed=$PWD/.cache/bench
if ! cmp -s requirements/runtime.txt "$installed/runtime.txt"; then
  python -m venv --clear "$installed"
  "$installed/bin/pip" install -q --require-hashes -r requirements/runtime.txt
  cp requirements/runtime.txt "$installed"
fi
pip wheel -q --no-deps --no-build-isolation -w "$installed/wheel" .
"$installed/bin/pip" install -q --no-deps --no-index --force-reinstall "$installed"/wheel/*.whl
rm -r "$installed/wheel"
exec python -m bench --installed "$installed/bin" "$@"
