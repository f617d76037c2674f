"""The effects of a plan: API writes, Events, links, and the threads and Jobs that run wipes."""
