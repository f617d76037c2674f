"""What runs inside a wipe Job. The pod may start long after the Job was made, so it repeats every check."""

import signal
import threading
from pathlib import Path

import structlog
from pydantic import TypeAdapter, ValidationError

from agent.destroy.attempt import WipeAttempt
from agent.ledger.file import Ledger, LedgerError
from agent.ledger.locks import Report
from agent.model.wipe import Refused, WipeError, WipeRequest
from agent.operations import lower_io_priority
from agent.volumes.transitions import asks_for
from common.contract.volume import PersistentVolume
from common.kube.api import Api
from common.kube.cache import WatchCache
from common.kube.resources import VOLUMES
from common.runtime.errors import UsageError

log = structlog.get_logger()

REPORT_INTERVAL = 2.0
SYNC_PATIENCE = 60.0


def run_job(encoded: str, api: Api, state_dir: Path) -> int:
    try:
        request = TypeAdapter(WipeRequest).validate_json(encoded)
    except ValidationError:
        raise UsageError(
            "--wipe-job takes what the agent wrote into the Job; delete the Job to get a new one"
        ) from None
    attempt = WipeAttempt(request, api, state_dir)
    synced, finished = threading.Event(), threading.Event()
    query = {"fieldSelector": f"metadata.name={request.pv_name}"}
    pv_watch = WatchCache(
        api, VOLUMES, PersistentVolume.decode, query=query, on_change=attempt.notice, on_sync=synced.set
    )
    signal.signal(signal.SIGTERM, lambda *_: attempt.control.stop("the pod is being stopped"))

    def report_progress() -> None:
        while not finished.wait(REPORT_INTERVAL):
            if not attempt.lock.read_report(request.release).level:
                attempt.lock.write_report(Report(request.release, attempt.control.share_done))

    threading.Thread(target=pv_watch.run, daemon=True).start()
    reporter = threading.Thread(target=report_progress, daemon=True)
    reporter.start()
    try:
        synced.wait(SYNC_PATIENCE)
        if problems := pv_watch.problems():
            raise Refused(problems[0])
        _the_ledger_asks_for_it(request, Ledger(state_dir, api.clock))
        lower_io_priority()
        outcome = Report(request.release, level=attempt.perform())
    except WipeError as error:
        outcome = Report(request.release, error=str(error))
    finished.set()
    reporter.join()
    attempt.lock.write_report(outcome)
    if outcome.error:
        log.error("not wiped", pv=request.pv_name, error=outcome.error)
        return 1
    log.info("wiped", pv=request.pv_name, level=outcome.level)
    return 0


def _the_ledger_asks_for_it(request: WipeRequest, ledger: Ledger) -> None:
    """Refuses a wipe that the ledger does not ask for. This also catches a wrong node or state folder."""
    try:
        record = ledger.read().volumes.get(request.identity)
    except (OSError, ValueError, LedgerError) as error:
        raise Refused(f"cannot read the agent's ledger ({error}); check JOB_STATE_HOST_DIR") from None
    if not (record and asks_for(record, request)):
        raise Refused("the agent's ledger no longer asks for this wipe")
