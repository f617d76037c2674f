"""Builds volumes from blank drives with LVM and LUKS, and keeps them active.

preparer.py makes one pass: observe.py gathers what facts.py describes, links.py names the links, plan.py decides, and
work.py does the slow part. entries.py and messages.py tell the rest of the agent. Only record.py is loaded on a node
whose classes have no `prepare`.
"""
