#!/bin/sh
exec /opt/venv/bin/python -I -m agent.destroy.scripts quick_reset.sh "$@"
