"""The command line. A command imports what it needs when it runs, so `--help` never waits for torch."""

from capsnet.cli.app import main

__all__ = ["main"]
