#!/bin/sh
exec /opt/venv/bin/python -I -m agent.destroy.scripts shred.sh "$@"
