"""Two looks at a published volume that are too costly for every scan: for data on it, and for files beneath it."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

from agent.host import contents
from agent.host.mount_points import has_files, has_files_beneath
from agent.host.mounts import MountTable
from agent.model.volume import FILESYSTEM, Entry, NotAVolume, SkipReason
from common.runtime.clock import Clock
from common.runtime.frozen import frozen
from common.runtime.tasks import OUTLASTS_A_PASS, Late, Tasks

_Key = tuple[str, str, str]  # what is asked, the entry's path, and its volume's identity


@frozen
class _Answer:
    yes: bool
    first_asked: float
    ask_again: float


class SpotChecks:
    """A "no" is good for one health period. A "yes" is likelier to change, so it is checked often at first."""

    def __init__(self, clock: Clock, period: float, on_late_result: Callable[[], None]) -> None:
        self._clock = clock
        self._period = period
        self._tasks: Tasks[_Key, bool] = Tasks(clock, on_late_result, (OSError, NotAVolume), good_for=OUTLASTS_A_PASS)
        self._answers: dict[_Key, _Answer] = {}
        self._late: set[_Key] = set()

    def annotate(
        self,
        entries: list[Entry],
        published: Collection[str],
        bound: Collection[str],
        table: MountTable,
        only: Collection[str] | None,
    ) -> list[Entry]:
        """With `only`, it takes in late answers, and asks only what is new of the entries at those paths."""
        questions: dict[_Key, Callable[[], bool]] = {}
        for entry in entries:
            volume = entry.volume if not (entry.pending or entry.fault) else None
            if entry.host_path in published and entry.skip and entry.skip.reason is SkipReason.NOT_MOUNTED:
                questions[_key("stranded", entry)] = partial(has_files, entry.path)
            elif entry.host_path in published and volume and volume.kind == FILESYSTEM:
                questions[_key("stranded", entry)] = partial(has_files_beneath, entry.path, table)
            if entry.host_path in bound and volume:
                questions[_key("blank", entry)] = partial(contents.is_blank, entry.path, volume.marks, table)

        now = self._clock.monotonic()
        answers = {key: answer for key, answer in self._answers.items() if key in questions}
        if only is None:
            due = {key for key in questions if key not in answers or answers[key].ask_again <= now}
        else:
            due = {key for key in questions if key in self._late or (key[1] in only and key not in answers)}
        results = self._tasks.run({key: ask for key, ask in questions.items() if key in due})
        self._late = {key for key, result in results.items() if isinstance(result, Late)}
        for key, yes in results.items():
            if isinstance(yes, bool):
                first_asked = answers[key].first_asked if key in answers else now
                unmounted = not key[2]  # a pod may be writing there right now
                wait = 0 if unmounted else min(self._period, now - first_asked) if yes else self._period
                answers[key] = _Answer(yes, first_asked, now + wait)
        self._answers = answers

        def annotated(entry: Entry) -> Entry:
            stranded, blank = (answers.get(_key(question, entry)) for question in ("stranded", "blank"))
            stranded_files, looks_blank = bool(stranded and stranded.yes), blank.yes if blank else None
            if (stranded_files, looks_blank) == (entry.stranded_files, entry.looks_blank):
                return entry
            return replace(entry, stranded_files=stranded_files, looks_blank=looks_blank)

        return [annotated(entry) for entry in entries]


def _key(question: str, entry: Entry) -> _Key:
    return question, entry.path, entry.volume.identity if entry.volume else ""
