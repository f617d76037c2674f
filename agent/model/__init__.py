"""The words that every layer uses: drives, volumes, entries, the lifecycle and reasons. Nothing here does I/O."""
