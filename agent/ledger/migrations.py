"""Each step from one format of the ledger to the next. They work on plain JSON, so later changes cannot alter them."""

from collections.abc import Callable

from common.kube.documents import Json


def _from_format_1(ledger: Json) -> Json:
    return {
        "volumes": {identity: _record_from_format_1(record) for identity, record in ledger["disks"].items()},
        "pvs": ledger.get("volumes", {}),
        **{key: ledger[key] for key in ("pv_names", "links", "searched") if key in ledger},
    }


def _record_from_format_1(old: Json) -> Json:
    """Format 1 spread the lifecycle over five fields, and kept only the last claim, if any."""
    claim, wipe, pv_deleted = old.get("claim"), old.get("wipe"), old.get("condemned", False)
    state: Json
    if claim and wipe and wipe.get("result"):
        state = {"name": "wiped", "claim": claim, "last_wipe": wipe["result"]}
        if pv_deleted:
            state, old = {"name": "clean", "last_wipe": wipe["result"]}, old | {"pv_uid": ""}
    elif claim and wipe:
        state = {"name": "wiping", "claim": claim, "pv_deleted": pv_deleted}
    elif claim and pv_deleted:
        state = {"name": "wipe-due", "claim": claim}
    elif old["state"] == "used":
        state = {"name": "used", "claim": claim}
    else:
        state = {"name": {"cleared": "clean", "offered": "offered"}[old["state"]], "last_wipe": old.get("wiped", "")}
    unnamed_claim = {"namespace": "local-volume-provisioner", "name": "unknown"}
    return {
        "state": state,
        "claims": [claim or unnamed_claim] if old.get("bound") else [],
        **{key: old[key] for key in ("path", "pv_name", "pv_uid", "version") if key in old},
    }


def _from_format_2(ledger: Json) -> Json:
    """Format 2 kept what it knew of a PV in its volume's record."""
    volumes = {identity: _record_from_format_2(record) for identity, record in ledger["volumes"].items()}
    pvs = {uid: {"identity": identity} for uid, identity in ledger.get("pvs", {}).items()}
    for identity, record in ledger["volumes"].items():
        if (uid := record.get("pv_uid")) in pvs and pvs[uid]["identity"] == identity:
            pvs[uid] |= _pv_from_format_2(record)
    groups = {name: _group_from_format_2(group) for name, group in ledger.get("groups", {}).items()}
    return ledger | {"volumes": volumes, "pvs": pvs, "groups": groups}


def _group_from_format_2(old: Json) -> Json:
    """All its slices had one size, and took their names from their numbers."""
    alike = {"group": old["name"], "size": old["slice_size"], "encrypted": old["layout"].get("encrypt", False)}
    numbered = enumerate(old.get("logical_uuids", ()))
    return old | {
        "slices": [alike | {"number": n, "link": f"{old['stem']}-{n}", "logical_uuid": each} for n, each in numbered]
    }


def _record_from_format_2(old: Json) -> Json:
    """Format 2 did not say why a volume was free. A claim or a stamp with no wipe since shows a hand-over."""
    state, claims, origin = old["state"], old.get("claims"), "unknown"
    if state["name"] == "used":
        retained = state.get("retention", "none") != "none"
        state = state | {"retained": retained, "holds": "unknown" if not claims else "kept" if retained else "claims"}
    elif state.get("last_wipe") and not claims:
        origin = "wiped"
    elif state["name"] in ("clean", "offered") and (claims or old.get("stamp")):
        state, origin = state | {"holds": "kept"}, "accepted"
    return old | {"state": state, "origin": origin}


def _pv_from_format_2(record: Json) -> Json:
    """Its old stamp counts as its token until the agent has given it a random one."""
    state, stamp = record["state"], record.get("stamp", "")
    retained = stamp.endswith("/Retain") if state.get("claim") else state.get("retain", False)
    return {
        "claim": state.get("claim"),
        "policy": "Retain" if retained else "Delete",
        "stamp": stamp,
        "previous_stamp": "" if state.get("retention") == "requested" else None,
        "version": record.get("version", 0),
    }


# By the format that each starts from.
MIGRATIONS: dict[int, Callable[[Json], Json]] = {1: _from_format_1, 2: _from_format_2}
