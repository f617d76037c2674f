"""The only code that destroys data, and the checks that stand before it.

Read attempt.py first: it is one wipe from start to end. It asks the disk with checks.py and the API server with
live_check.py, and then runs one of device.py, filesystem.py, keys.py and custom_cleaner.py. erase.py does the same for
a whole drive, and groups.py has what building and taking down a pool destroy. Whether any of this is due is decided in
the plan.py of volumes, drives and pools.
"""
