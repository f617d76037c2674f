"""Real parts for the demo, the tests and the benchmarks: a throwaway control plane, and disks of our own making."""
