"""Builds volumes from blank drives with LVM and LUKS, and keeps them active. It is loaded only if a class needs it.

preparer.py makes one pass: observe.py gives the facts.py, links.py names the links, plan.py decides with layout.py, and
work.py does the slow part on a thread. entries.py and messages.py tell the rest of the agent. What destroys data is in
agent/destroy.
"""
