"""The agent's entry point."""

from common.runtime.start import importing


def start() -> None:
    with importing():
        from agent.main import main
    main()
