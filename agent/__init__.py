"""The node agent. Each package imports only those below it:

loop      when a pass runs, and the pass itself: observe, plan, save the ledger, apply
apply     API writes, Events, links, and the threads and Jobs that run wipes
destroy   the last checks before a wipe, and the only code that destroys data
plan      pure: classify.py names each volume's situation, and decide.py picks the action
host, cluster, ledger     what is observed and stored
config    the settings
model     drives, volumes, their lifecycle and the reason codes, with no I/O
"""
