"""What a claim gets: PVs, holds, wipes and wipe Jobs.

reconcile.py makes one pass. catch_up.py takes each change to a PV into the records, by the rules in tokens.py.
plan.py then names each volume's situation and gives its action, and applier.py carries that out: as a write to the PV
in pv_writes.py, or as a wipe in wipes.py. What destroys data is in agent/destroy.
"""
