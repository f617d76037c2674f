"""From a snapshot of the node to an action for each volume. Nothing here has effects.

history.py brings the ledger's records up to date, and pairing.py gathers the facts about each volume. classify.py
names the volume's situation, and decide.py maps that to an action. manifest.py and messages.py spell the action out.
"""
