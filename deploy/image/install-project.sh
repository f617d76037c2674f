#!/bin/sh
# Installs the project into /opt/venv, and compiles everything there.
set -eu
/opt/tools/bin/hatchling build --target wheel --directory /opt/wheel
/opt/tools/bin/pip --python /opt/venv/bin/python install --no-compile --no-deps --no-index /opt/wheel/*.whl
# Bytecode that goes by no file's time stays valid whatever a builder does to those.
/opt/venv/bin/python -m compileall -q -f --invalidation-mode unchecked-hash /opt/venv/lib
