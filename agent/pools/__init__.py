"""Builds volumes from blank drives with LVM and LUKS, and keeps them active.

A pool is one LVM volume group, which the code calls a group. It is cut into equal slices when it is built, or makes a
volume for each claim on demand. The code calls a volume of either kind a slice. A spent one waits to be zeroed and
removed. A step is one piece of slow work on a group.

preparer.py makes one pass: observe.py gathers what facts.py describes, links.py names the links, plan.py decides, and
work.py does the slow part. For volumes on demand, allocator.py, allocation.py and logical_volumes.py do the jobs of
preparer.py, plan.py and work.py. entries.py and messages.py tell the rest of the agent. Only record.py is loaded on a
node that has no pool, and no class with `prepare`.
"""
