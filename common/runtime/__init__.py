"""What any program needs: flags, logs, HTTP, the clock and units."""
