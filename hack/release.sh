#!/usr/bin/env bash
# Publishes both images and the chart, on one version. See --help and docs/releasing.md.
# It needs no Python package, so unlike the other scripts it installs nothing.
set -euo pipefail
cd "$(dirname "$0")"
"${PYTHON:=python3}" -c 'import sys; sys.exit(sys.version_info < (3, 11))' || {
  echo "release.sh: this needs Python 3.11 or later; set PYTHON to one" >&2
  exit 1
}
exec "$PYTHON" -m release "$@"
