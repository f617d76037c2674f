"""The node agent. It looks after three kinds of thing, and each has a package with its record, rules and effects.

volumes      what a claim gets: PVs, holds, wipes and wipe Jobs
drives       the hardware: selection, inventory, health, cordons and erases
pools        LVM and LUKS on blank drives

loop.py decides when to make a pass over them, and operations.py runs their slow work. destroy is the only code that
destroys data, and ledger the only code that writes the ledger. host, cluster and config are what the agent observes,
and model has the words that all of these share.
"""
