#!/bin/sh
exec /opt/venv/bin/python -I -m agent.wipe.scripts fsclean.sh "$@"
