"""Importing this adds the process's calls and events to the timeline of ``oakum run --record``."""

import os

from oakum.timeline.file import TraceFile
from oakum.timeline.scribe import Scribe

# A daemon can outlive the command, and then there is nothing to join.
if (_file := TraceFile.join(os.environ["OAKUM_RECORDING"])) is not None:
    Scribe(_file).listen()
