"""The node's mounts and devices, and the programs that work on them. It reads, and destroys no data.

luks.py, lvm.py and mappings.py also open and close the agent's own volumes, and run the commands that others give them.
"""
