"""The lab's webhook and policy act on the real API server, and only on what they were given."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from common.kube.errors import ApiError
from common.kube.resources import CLAIMS
from lab.admission import Webhook, of_class, policy
from lab.wait import until


def test_a_webhook_denies_alters_and_hangs(plane, cluster, unique):
    with Webhook(plane, of_class(unique), resource=CLAIMS) as webhook, ThreadPoolExecutor() as pool:
        webhook.deny("not today", "CREATE")
        with pytest.raises(ApiError, match="not today"):
            cluster.add_claim("a", unique)
        cluster.add_claim("other", f"{unique}-other")

        webhook.mutate(lambda claim: claim["metadata"].update(labels={"altered": "yes"}), "CREATE")
        assert cluster.add_claim("a", unique)["metadata"]["labels"] == {"altered": "yes"}
        plane.api.request("delete", CLAIMS, "a", unique, query={"dryRun": "All"})
        assert [review.dry_run for review in webhook.seen("DELETE")] == [True]

        webhook.hang("CREATE")
        created = pool.submit(cluster.add_claim, "b", unique)
        until(lambda: webhook.hanging)
        assert not cluster.claim_phase("b")
        webhook.release()
        assert created.result()["metadata"]["name"] == "b"
        assert [review.name for review in webhook.seen("CREATE")] == ["a", "a", "b"]
        webhook.deny("not today")
    assert cluster.add_claim("c", unique)


def test_a_policy_refuses_while_it_is_open(plane, cluster, unique):
    with policy(plane.api, of_class(unique), "not today", "CREATE", user="admin", resource=CLAIMS):
        with pytest.raises(ApiError, match="not today"):
            cluster.add_claim("a", unique)
        cluster.add_claim("other", f"{unique}-other")
    assert cluster.add_claim("a", unique)
