"""What the three programs agree on: labels, annotations, who owns a PV, and what state it is in."""
