"""The only code that destroys data, and the checks that stand before it.

Read attempt.py first: it is one wipe from start to end. It runs checks.py, and then one of device.py, filesystem.py
and custom_cleaner.py, and stacks.py and top_folder.py leave the volume like new.
An encrypted volume is wiped by keys.py, and groups.py has what building and taking down prepared drives destroy.
Whether a wipe is due at all is decided in agent/plan/classify.py.
"""
