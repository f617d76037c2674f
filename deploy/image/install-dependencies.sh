#!/bin/sh
# Makes /opt/venv with the locked packages, and /opt/tools with what installs into it. Only the first is shipped.
set -eu
python3 -m venv /opt/tools
python3 -m venv --without-pip /opt/venv
set -- --quiet --no-cache-dir --no-compile --disable-pip-version-check --require-hashes --only-binary :all:
# The build backend and what it needs, out of the developers' lock.
awk '/^[^ ]/ { wanted = /^(hatchling|packaging|pathspec|pluggy|tomlkit|trove-classifiers)==/ } wanted' \
  requirements/dev.txt >backend.txt
/opt/tools/bin/pip install "$@" --requirement backend.txt
/opt/tools/bin/pip --python /opt/venv/bin/python install "$@" --requirement requirements/runtime.txt

# The programs use the kubernetes package only for credentials and transport. These are its async half, what only that
# half needs, and the typed APIs and models, which load on first use.
/opt/tools/bin/pip --python /opt/venv/bin/python uninstall --quiet --yes \
  aiohappyeyeballs aiohttp aiohttp-retry aiosignal frozenlist multidict propcache yarl
cd /opt/venv/lib/python3*/site-packages/kubernetes
rm -r aio client/api/[a-z]*.py client/models/[a-z]*.py
