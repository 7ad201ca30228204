"""The errors that end a command with one line for the user."""

import logging
import os
from typing import ClassVar, NoReturn


class AfterwordError(Exception):
    """A failure that the user can fix.

    Its message is the one line that is printed, so it names the remedy.
    """


class BrokerUnreachableError(AfterwordError):
    """A message broker did not respond, so calls on its other resources would fail too."""

    summary: ClassVar[str]
    """The cause and the remedy, without a resource name. `doctor` prints it once for the broker."""


class LostPeerError(AfterwordError):
    """The connection to another process of the cluster was lost. That process has the cause."""


def abort_process(message: str) -> NoReturn:
    """Log `message` and exit at once, from any thread, even if the dataflow is stuck.

    As a crash, it loses nothing.
    """
    logging.getLogger(__name__).critical(message)
    os._exit(1)
