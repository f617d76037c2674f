"""The controller's entry point."""

from common.runtime.start import importing


def start() -> None:
    with importing():
        from cleanup_controller.main import main
    main()
