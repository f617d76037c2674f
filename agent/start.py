"""The agent's entry point. Imports make little garbage, and looking for it would add a fifth to their time."""

import gc


def start() -> None:
    gc.disable()
    from agent.main import main

    gc.freeze()
    gc.enable()
    main()
