#!/usr/bin/env bash
# Lint, types, the import contract and the tests that are not marked slow. With arguments, it runs only pytest, with them.
set -euo pipefail
# shellcheck source=hack/env.sh
source "$(dirname "$0")/env.sh"

((EUID == 0)) || die "the tests attach loop devices, so run this as root"
need mkfs.ext4:e2fsprogs mkfs.xfs:xfsprogs mkfs.btrfs:btrfs-progs openssl:openssl setpriv:util-linux git:git
need buildah:buildah skopeo:skopeo
need_tools etcd kube-apiserver kube-controller-manager kube-scheduler kubectl helm prometheus shellcheck

if (($#)); then
  exec pytest "$@"
fi
ruff check
ruff format --check
mypy
lint-imports --no-cache
git grep -lzE '^(#!.*(bash|/sh)|# shellcheck shell)' -- ':!*.py' ':!*.md' | xargs -0 shellcheck -x
# Most tests wait on other processes, so more workers than cores pay off.
pytest -n 4 --dist worksteal -m "not slow"
