"""The controller's part in volumes on demand, which common/contract/on_demand.py describes. It deletes no claim or PV.

nodes.py follows what each agent says on its Node, capacities.py tells the scheduler, and claims.py passes each claim to
the agent of its selected node, or back to the scheduler.
"""
