#!/bin/sh
exec /opt/venv/bin/python -I -m agent.destroy.scripts dd_zero.sh "$@"
