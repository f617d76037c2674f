"""From a snapshot of the node to an action for each volume. Nothing here has effects.

history.py brings the ledger's records up to date, and pairing.py gathers the facts about each volume. classify.py
names the volume's situation, once disputes.py has settled what its PV and the ledger disagree on. decide.py maps the
situation to an action, and manifest.py and messages.py spell that out.
"""
