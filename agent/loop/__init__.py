"""When a pass runs and the pass itself, with leadership, the start-up taint, the gauges and `--check`."""
