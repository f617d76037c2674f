"""Plans each volume, fetching the costly facts that its classification asks for."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from agent.cluster.other_pvs import OtherPvs
from agent.cluster.retries import Retries
from agent.cluster.view import ClusterView, free_name, live_claims, pvs_of_shared_volume, retain_sticks
from agent.host.scan import Scanner
from agent.model.volume import Skip, SkipReason
from agent.volumes.actions import Fetch, Idle, SkipEntry, Step
from agent.volumes.applier import FETCH
from agent.volumes.elsewhere import Elsewhere
from agent.volumes.facts import NOTHING_FETCHED, Fact, Fetched, Peers, Snapshot, VolumeFacts
from agent.volumes.plan import plan
from agent.volumes.pv_writes import retry_key
from common.kube.api import Api
from common.kube.errors import ApiError
from common.runtime.tasks import Late, Tasks

# How long a late answer, and the facts already fetched for its volume, are kept for the next pass. That pass starts at
# once but can be slow, and a wipe needs several answers in turn. If they expired sooner, the wipe might never begin.
GOOD_FOR = 120.0
PEERS_GOOD_FOR = 30.0
GOOD_AFTER_DECIDING = 5.0
SEARCH_GOOD_FOR = 5.0
SHARED_GRACE = 60.0  # how long a shared volume is left to the node that last had it, once that has no PV for it
_SEARCH = "search"
_READS = tuple(fact.value for fact in (Fact.BLANK, Fact.ALL_ZERO, Fact.SAMPLE, Fact.SIGNATURE))


class _Kept(NamedTuple):
    fetched: Fetched
    until: float


class Fetcher:
    """A slow answer holds up only its own volume, and wakes the agent when it comes."""

    def __init__(
        self,
        api: Api,
        view: ClusterView,
        scanner: Scanner,
        other_pvs: OtherPvs,
        tasks: Tasks[Hashable, Any],
        retries: Retries,
    ) -> None:
        self._api = api
        self._clock = api.clock
        self._view = view
        self._scanner = scanner
        self.elsewhere = Elsewhere(other_pvs, scanner, tasks)
        self._tasks = tasks
        self._retries = retries
        self._kept: dict[Hashable, _Kept] = {}
        self._searched_at: dict[str, float] = {}  # by identity: when the last search that covered it ended
        self._searches_begun = self._last_finished_search = 0
        self._searches_before: dict[Hashable, int] = {}  # how many had begun when each wipe first asked for one
        self._started = self._clock.monotonic()
        self._peer_seen: dict[str, float] = {}

    def forget_peers(self) -> None:
        """Has the next pass ask again about the PVs that other nodes have for this node's disks."""
        self.elsewhere.rescanned()
        self._kept = {
            key: kept
            for key, kept in self._kept.items()
            if kept.fetched.peers is None or kept.fetched != Fetched(peers=kept.fetched.peers)
        }

    def plan_all(self, volumes: Sequence[VolumeFacts], at_rest: Collection[str]) -> list[Step]:
        """A step for each volume. Its action is `Fetch` only if that fact is slow to come, or failed."""
        now = self._clock.monotonic()
        self._kept = {key: kept for key, kept in self._kept.items() if now < kept.until}
        steps = [plan(self._with_kept(facts)) for facts in volumes]
        present = {*at_rest, *(facts.volume.identity for facts in volumes if facts.volume)}
        self._searched_at = {identity: at for identity, at in self._searched_at.copy().items() if identity in present}
        self.elsewhere.keep_only(present)
        if self._searches_before:
            keys = set(map(_key, volumes))
            self._searches_before = {key: count for key, count in self._searches_before.items() if key in keys}

        asking: Iterable[int] = range(len(steps))
        while answers := self._fetch({i: steps[i] for i in asking if isinstance(steps[i].action, Fetch)}):
            for index, answer in answers.items():
                facts = steps[index].facts
                steps[index] = plan(replace(facts, fetched=replace(facts.fetched, **answer)))
            asking = answers.keys()

        for step in steps:
            if step.facts.fetched is not NOTHING_FETCHED or isinstance(step.action, Fetch):
                self._keep(step)
        undecided = (step for step in steps if isinstance(step.action, Fetch | Idle) or _still_waits(step))
        self._scanner.whole_reads.stop_all_but({step.facts.path for step in undecided})
        return steps

    def search(self, snapshot: Snapshot) -> bool:
        """Searches the unlabelled PVs for this node's, or goes on waiting for that. True once it is done."""
        result = self._tasks.run({_SEARCH: partial(self._search, snapshot)})[_SEARCH]
        if isinstance(result, Exception):
            raise result
        return not isinstance(result, Late)

    def _with_kept(self, facts: VolumeFacts) -> VolumeFacts:
        kept = self._kept.get(_key(facts)) if self._kept else None
        return replace(facts, fetched=kept.fetched) if kept else facts

    def _keep(self, step: Step) -> None:
        """Keeps a waiting volume's facts for the next pass, and a little beyond its decision.

        Otherwise two slow volumes would keep fetching the same facts again in turn.
        """
        key, fetched, now = _key(step.facts), _finished_facts(step.facts.fetched), self._clock.monotonic()
        if (before := self._kept.get(key)) and before.fetched == fetched:
            return
        if _still_waits(step):
            self._kept[key] = _Kept(fetched, now + (GOOD_FOR if fetched.peers is None else PEERS_GOOD_FOR))
        elif before:
            self._kept[key] = _Kept(fetched, now + GOOD_AFTER_DECIDING)

    def _fetch(self, asking: dict[int, Step]) -> dict[int, dict[str, Any]]:
        """The new field of `Fetched` for each step that got its answer."""
        wanted = {i: (step.facts, step.action.fact) for i, step in asking.items() if isinstance(step.action, Fetch)}
        scanner = self._scanner
        readers: dict[Fact, Callable[..., Mapping[str, object]]] = {
            Fact.BLANK: scanner.blank,
            Fact.SAMPLE: scanner.sample,
            Fact.SIGNATURE: scanner.signature,
        }
        read = {
            kind: reader({_key(facts): facts.entry for facts, fact in wanted.values() if fact is kind and facts.entry})
            for kind, reader in readers.items()
        }
        answers: dict[int, Any] = {}
        task_of: dict[int, Hashable] = {}
        calls: dict[Hashable, Callable[[], Any]] = {}
        to_find: dict[Hashable, VolumeFacts] = {}
        for index, (facts, fact) in wanted.items():
            if fact in read:
                answers[index] = read[fact][facts.path]
            elif fact is Fact.ALL_ZERO and facts.entry:
                answers[index] = self._scanner.all_zero(facts.entry)
            elif fact is Fact.SEARCHED and self._was_searched_for(facts):
                answers[index] = True
            elif not self._retries.due(retry_key(FETCH, facts)):
                continue
            elif fact is Fact.OTHER_PVS:
                task_of[index] = _key(facts)
                to_find[task_of[index]] = facts
            else:
                next_search = (_SEARCH, self._last_finished_search)  # so that no earlier one's late answer is taken
                task_of[index] = next_search if fact is Fact.SEARCHED else (_key(facts), fact)
                calls[task_of[index]] = partial(self._ask_server, facts, fact)
        results = self._tasks.run(calls) | (self.elsewhere.find(to_find) if to_find else {})
        for index, task in task_of.items():
            if self._is_answer(results[task], *wanted[index]):
                answers[index] = results[task]
        return {index: {wanted[index][1].value: answer} for index, answer in answers.items()}

    def _is_answer(self, result: object, facts: VolumeFacts, fact: Fact) -> bool:
        """Whether the result can be used. If the request failed or must be repeated, this schedules the retry."""
        key = retry_key(FETCH, facts)
        if isinstance(result, Late):
            return False
        if isinstance(result, ApiError):
            self._retries.failed(key, f"{facts.path}: {result}", result)
            return False
        if isinstance(result, Exception):
            raise result
        if fact is Fact.SEARCHED and not self._was_searched_for(facts):
            self._retries.postpone(key)  # the volume came after that search had begun
            return False
        self._retries.succeeded(key)
        return True

    def _ask_server(self, facts: VolumeFacts, fact: Fact) -> object:
        pv, record = facts.pv, facts.record
        match fact:
            case Fact.FREE_NAME if facts.entry:
                snapshot, last_name = facts.snapshot, record.pv_name if record else ""
                return free_name(self._view, snapshot.node, facts.entry, last_name, snapshot.pv_changes)
            case Fact.LIVE_CLAIMS:
                claims = [each.claim for each in (record, facts.own_record, facts.pv_record, pv) if each]
                claims += [*(record.claims[-1:] if record else ()), facts.claim_as_first_seen]
                return live_claims(self._api, dict.fromkeys(filter(None, claims)))
            case Fact.PEERS:
                return self._peers(facts)
            case Fact.SERVER_VERSION if pv:
                live = self._view.read(pv.name)
                return live.version if live and live.uid == pv.uid else 0
            case Fact.RETAIN_STICKS if pv:
                return retain_sticks(self._api, pv)
            case Fact.SEARCHED:
                return self._search(facts.snapshot)
        raise ValueError(f"{fact} does not apply to {facts.path}")

    def _peers(self, facts: VolumeFacts) -> Peers:
        assert facts.volume
        identity, own_uid = facts.volume.identity, facts.pv and facts.pv.uid
        others = tuple(pv for pv in pvs_of_shared_volume(self._api, identity) if pv.uid != own_uid)
        now = self._clock.monotonic()
        if others:
            self._peer_seen[identity] = now
        return Peers(others, now - self._peer_seen.get(identity, self._started) < SHARED_GRACE)

    def _search(self, snapshot: Snapshot) -> bool:
        """One search serves every volume that is there when it begins."""
        self._searches_begun = number = self._searches_begun + 1
        self._view.search()
        self._last_finished_search = number
        present = [*snapshot.at_rest, *(entry.volume.identity for entry in snapshot.entries if entry.volume)]
        self._searched_at.update(dict.fromkeys(present, self._clock.monotonic()))
        return True

    def _was_searched_for(self, facts: VolumeFacts) -> bool:
        """Whether an earlier search of the unlabelled PVs will do, so that retries do not each list the cluster's PVs.

        A wipe needs a search that began after it fell due, and an offer needs a recent one. For creating a PV, any
        search since the volume appeared will do.
        """
        if facts.record and facts.record.is_used:
            return self._last_finished_search > self._searches_before.setdefault(_key(facts), self._searches_begun)
        when = self._searched_at.get(facts.volume.identity) if facts.volume else None
        return when is not None and (facts.pv is None or self._clock.monotonic() - when < SEARCH_GOOD_FOR)


def _key(facts: VolumeFacts) -> Hashable:
    """The cache key for fetched facts. They are fetched again if any part of it changes."""
    entry, pv, volume = facts.entry, facts.pv, facts.volume
    return (
        facts.path,
        entry and entry.storage_class,
        pv and (pv.uid, pv.version),
        volume and volume.identity,
        facts.record,
    )


def _is_unfinished(read: object) -> bool:
    return isinstance(read, Skip) and read.reason is SkipReason.READING


def _finished_facts(fetched: Fetched) -> Fetched:
    """Without the reads that are still under way, so that the next pass asks for them again."""
    unfinished = {name: None for name in _READS if _is_unfinished(getattr(fetched, name))}
    return replace(fetched, **unfinished) if unfinished else fetched


def _still_waits(step: Step) -> bool:
    """Whether to keep the step's facts. Waiting on another node's PV counts too, or every pass would list PVs."""
    if (fetched := step.facts.fetched) is NOTHING_FETCHED:
        return isinstance(step.action, Fetch)
    on_peer = step.action == SkipEntry(SkipReason.SHARED) and fetched.peers is not None and bool(fetched.peers.pvs)
    return on_peer or isinstance(step.action, Fetch) or fetched is not _finished_facts(fetched)
