"""What a claim gets: PVs, holds, wipes and wipe Jobs.

reconcile.py makes one pass. catch_up.py takes each change to a PV into the records, by the rules in tokens.py. plan.py
then names each volume's situation and gives its action, and applier.py carries that out: as a write to the PV in
pv_writes.py, or as a wipe in wipes.py. What destroys data is in agent/destroy.

Words that these files share:

* free: the PV has no claimRef, or only the agent's NOT_OFFERED claimRef. A volume is free if no claim has it, or can
  have left data on it.
* on offer: the PV has no claimRef, so any PVC can bind it.
* set aside: the PV's claimRef has no UID. It is NOT_OFFERED while the agent checks the volume, or names one PVC.
* held: the agent gave the PV a claimRef and the policy Retain, to keep the data until an operator decides. A record's
  `holds` is something else: it says what data is on the volume.
* withdrawn: the agent deleted the PV.
* withheld: the volume works but may not be offered, for example because its drive is cordoned.
* handed on: an operator removed or changed a Released PV's claimRef, so that the next PVC gets the data.
* from the past: the PV shows an earlier state, as after an etcd restore or `kubectl apply` of an old manifest.
* replacement: a blank volume that has appeared at a Bound PV's path. The volume before it is the PV's original.
* shared: several nodes see the volume. Their PVs for it are its peers.
"""
