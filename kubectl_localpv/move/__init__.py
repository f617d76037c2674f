"""`move`: copies a claim's data to another volume, and brings its workload back there. steps.py tells how."""
