"""The claimRef of a volume that is held for no living claim."""

import uuid
from dataclasses import replace

from agent.plan.facts import VolumeFacts
from common.contract import names
from common.contract.ownership import PROVISIONER
from common.contract.volume import ClaimRef


def placeholder(facts: VolumeFacts, last: ClaimRef | None) -> ClaimRef:
    """A claimRef with a UID that no claim has, and that differs each time a volume is held."""
    seen = (facts.pv.version if facts.pv else 0, facts.record.version if facts.record else 0, last and last.uid)
    uid = str(uuid.UUID(names.digest(facts.snapshot.node.name, facts.path, str(seen))))
    return replace(last or ClaimRef(PROVISIONER, "held"), uid=uid)
