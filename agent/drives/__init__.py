"""The node's hardware: selecting drives by rule, and their inventory, health, cordons and erases.

selector.py gives every device its verdict. inventory.py makes one pass over the drives: usage.py works out what is on
each, plan.py decides, objects.py writes the LocalDrives, and erases.py runs the erases that are due.
"""
