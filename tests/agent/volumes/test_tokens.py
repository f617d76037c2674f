import pytest

from agent.volumes import tokens
from agent.volumes.tokens import Verdict
from common.contract import names
from common.contract.volume import PersistentVolume

TOKEN = "0123456789abcdef"


@pytest.mark.parametrize(
    ("stamp", "verdict"),
    [
        (f"uid/{TOKEN}/Retain", Verdict.LIFTS_RETAIN),
        (f"uid/{TOKEN}", Verdict.UNDOES_RETAIN),
        (f"/{TOKEN}", Verdict.UNDOES_RETAIN),
        (f"earlier/{TOKEN}/Retain", Verdict.UNDOES_RETAIN),
    ],
)
def test_with_no_ledger_only_the_stamp_of_its_hold_lets_delete_free_a_held_pv(stamp, verdict):
    notes = {names.HELD: "it has data", names.HELD_FOR: "uid", names.LAST_CLAIM: stamp}
    spec = {"local": {"path": "/mnt/a"}, "capacity": {"storage": "1Gi"}, "accessModes": ["ReadWriteOnce"]}
    spec |= {"persistentVolumeReclaimPolicy": "Delete", "claimRef": {"namespace": "db", "name": "data", "uid": "uid"}}
    metadata = {"name": "a", "uid": "pv", "resourceVersion": "1", "annotations": notes}
    pv = PersistentVolume.decode({"metadata": metadata, "spec": spec, "status": {"phase": "Released"}})
    assert tokens.weigh(tokens.adopted(pv, "disk"), pv) is verdict
