"""The words that the whole agent shares: volumes, entries, marks, PVs' names and wipes. Nothing here does I/O."""
