from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cleanup_controller.model.facts import Approval, Facts
from cleanup_controller.model.records import CachedClaim, CachedVolume, Location
from cleanup_controller.plan import messages
from cleanup_controller.plan.decide import Action, decide
from common.contract.conditions import Condition

FREE = CachedVolume(name="pv", uid="pv-uid", version=1, location=Location((), ()))
BOUND = replace(FREE, phase="Bound", claim="ns/data", claim_uid="uid")
RELEASED = replace(BOUND, phase="Released")
RESERVED = replace(FREE, claim="ns/data")
CLAIM = CachedClaim(uid="uid", version=1, volume="pv")


def due(volume, claim=None, **changes):
    return replace(Facts(volume=volume, claim=claim, node="n", node_gone=True, overdue=0), **changes)


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        (due(BOUND, CLAIM), Action.DELETE_CLAIM),
        (due(replace(BOUND, policy="Retain"), CLAIM), Action.DELETE_CLAIM),
        (due(replace(BOUND, deleting=True), CLAIM), Action.DELETE_CLAIM),
        (due(BOUND, CLAIM, braked=True, approval=Approval.VALID), Action.DELETE_CLAIM),
        (due(BOUND, CLAIM, braked=True, approval=Approval.UNCHECKED), Action.CHECK_APPROVAL),
        (due(replace(BOUND, cleanup="approved"), CLAIM, braked=True, approval=Approval.EXPIRED), "Paused"),
        (due(FREE), Action.DELETE_VOLUME),
        (due(FREE, braked=True), Action.DELETE_VOLUME),
        (due(replace(FREE, policy="Retain")), Action.DELETE_VOLUME),
        (due(RESERVED), Action.DELETE_VOLUME),
        (due(RELEASED), Action.DELETE_VOLUME),
        (due(replace(RELEASED, phase="Failed")), Action.DELETE_VOLUME),
        (due(RELEASED, replace(CLAIM, uid="new")), Action.DELETE_VOLUME),
        (due(BOUND, CLAIM, node_gone=False), ""),
        (due(BOUND, CLAIM, node_gone=False, publisher_gone=True), ""),
        (due(RELEASED, node_gone=False, publisher_gone=True), "Unattended"),
        (due(BOUND, CLAIM, overdue=-0.1), "Waiting"),
        (due(FREE, overdue=-0.1), "Waiting"),
        (due(BOUND, CLAIM, machines_unreadable="not listed"), "Waiting"),
        (due(BOUND, replace(CLAIM, deleting=True)), "Waiting"),
        (due(BOUND), "Waiting"),
        (due(BOUND, replace(CLAIM, uid="new")), "Waiting"),
        (due(BOUND, replace(CLAIM, volume="other")), "Waiting"),
        (due(replace(BOUND, phase="Available")), "Waiting"),
        (due(replace(RELEASED, deleting=True)), "Waiting"),
        (due(BOUND, CLAIM, braked=True), "Paused"),
        (due(BOUND, CLAIM, braked=True, machine="m", overdue=-1), "Paused"),
        (due(BOUND, replace(CLAIM, cleanup="approved"), braked=True), "Paused"),
        (due(replace(BOUND, cleanup="approved"), CLAIM, machine="m"), "Machine"),
        (due(FREE, machine="m"), "Machine"),
        (due(replace(FREE, cleanup="never")), "OptedOut"),
        (due(replace(BOUND, cleanup="approved"), replace(CLAIM, cleanup="never")), "OptedOut"),
        (due(replace(RELEASED, policy="Retain")), "Retained"),
        (due(replace(RELEASED, policy="Recycle")), "Retained"),
        (due(replace(RESERVED, policy="Retain")), "Retained"),
        (due(replace(RELEASED, policy="Retain", status=Condition("Retained")), overdue=-1), "Retained"),
    ],
)
def test_decisions(facts, expected):
    plan = decide(facts)
    assert ((plan.status or "") if plan.action is Action.KEEP else plan.action) == expected


marks = st.sampled_from(["", "", "", "approved", "never"])
volumes = st.builds(
    replace,
    st.sampled_from([FREE, BOUND, RESERVED]),
    phase=st.sampled_from(["Pending", "Available", "Bound", "Released", "Failed"]),
    policy=st.sampled_from(["Delete", "Retain"]),
    deleting=st.booleans(),
    cleanup=marks,
    status=st.sampled_from([Condition(), Condition("Paused"), Condition("Retained")]),
)
claims = st.builds(replace, st.just(CLAIM), uid=st.sampled_from(["uid", "new"]), deleting=st.booleans(), cleanup=marks)


@given(volumes, st.none() | claims, st.booleans())
def test_a_stale_volume_is_acted_on_or_says_why_not(volume, claim, braked):
    plan = decide(facts := due(volume, claim, braked=braked))
    assert (plan.action is Action.KEEP) == bool(messages.status(plan, facts).message)


@given(
    volumes,
    st.none() | claims,
    st.sampled_from([{"node_gone": False}, {"overdue": -1}, {"machine": "m"}, {"machines_unreadable": "x"}]),
)
def test_any_one_obstacle_stops_everything(volume, claim, obstacle):
    plan = decide(due(volume, claim, **obstacle))
    assert (plan.action, plan.claim_given_up) == (Action.KEEP, False)
