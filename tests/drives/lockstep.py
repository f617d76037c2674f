"""Runs tests side by side, so that a slow step such as a reboot is taken once for all of them."""

import threading
from concurrent.futures import Future


class Lockstep:
    """All tests ask for the same shared steps in the same order, though any of them may end early."""

    def __init__(self, subject):
        self._subject = subject
        self._changed = threading.Condition()
        self._running = 0
        self._waiting = []

    def run(self, tests):
        """Takes functions by key, and gives the exceptions of those that failed. Shared steps run on this thread."""
        errors = {}

        def attempt(key):
            try:
                tests[key]()
            except BaseException as error:  # pytest's own failures are not Exceptions.
                errors[key] = error
            with self._changed:
                self._running -= 1
                self._changed.notify()

        self._running = len(tests)
        for key in tests:
            threading.Thread(target=attempt, args=(key,), daemon=True).start()
        while waiting := self._gather():
            steps = {step for step, _ in waiting}
            assert len(steps) == 1, f"the tests of one file ask for different steps at once: {steps}"
            steps.pop()(self._subject)
            for _, done in waiting:
                done.set_result(None)
        return errors

    def together(self, step):
        """Waits until every test has asked for `step` or has ended, and until `step(subject)` has run."""
        with self._changed:
            self._waiting.append((step, done := Future()))
            self._changed.notify()
        done.result()

    def _gather(self):
        with self._changed:
            self._changed.wait_for(lambda: len(self._waiting) == self._running)
            waiting, self._waiting = self._waiting, []
            return waiting
