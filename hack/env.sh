# shellcheck shell=bash
# Sourced by the other scripts: moves to the checkout's root and readies .venv with the locked packages.
cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

die() {
  echo "${0##*/}: $*" >&2
  exit 1
}

[[ $(uname -s) == Linux ]] || die "this needs Linux"
"${PYTHON:=python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
  die "this needs Python 3.11 or later; set PYTHON to one"

stamp=$({ pwd && cat pyproject.toml requirements/dev.txt | grep -v '^#'; } | sha256sum)
if [[ $stamp != "$(cat .venv/stamp 2>/dev/null)" ]]; then
  echo "Installing the locked Python packages into .venv" >&2
  [[ -x .venv/bin/pip ]] || "$PYTHON" -m venv .venv || die "cannot make a virtual environment; install python3-venv"
  {
    .venv/bin/python -m pip install --require-hashes -r requirements/dev.txt &&
      .venv/bin/python -m pip install --no-deps --no-build-isolation -e .
  } >.venv/install.log 2>&1 || die "pip failed: $(tail -n 5 .venv/install.log)"
  echo "$stamp" >.venv/stamp
fi
export PATH=$PWD/.venv/bin:$PATH:/usr/sbin:/sbin PYTHONPATH=$PWD/hack
unset PYTHONDONTWRITEBYTECODE # the tests start the programs hundreds of times

# need COMMAND:DEBIAN_PACKAGE...  Installs what is missing if it can, or says what to install.
need() {
  local pair missing=()
  for pair; do
    command -v "${pair%%:*}" >/dev/null || missing+=("${pair#*:}")
  done
  ((${#missing[@]})) || return 0
  if ((EUID)) || ! command -v apt-get >/dev/null; then
    die "install these first (Debian's names): ${missing[*]}"
  fi
  echo "Installing ${missing[*]}" >&2
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# need_tools NAME...  Puts Kubernetes's programs and the like on PATH; see lab/binaries.py for the names.
need_tools() {
  local folders
  folders=$(python -m lab.binaries "$@") || exit
  PATH=$PATH${folders:+:$folders}
  # The folders also hold other programs, so they come first only when a version was asked for.
  [[ -z ${KUBERNETES_VERSION:-} ]] || PATH=$PWD/.venv/bin:${folders:+$folders:}$PATH
}

# need_guest  Installs QEMU, and builds the image of the guest in lab/guest.
need_guest() {
  need qemu-system-x86_64:qemu-system-x86 mmdebstrap:mmdebstrap cpio:cpio mkfs.ext4:e2fsprogs
  python -m lab.guest.image
}
