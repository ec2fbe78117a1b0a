"""Track a run in the given folder, and exit in the middle of writing its third snapshot."""

import os
import sys

import test_posthoc

tracker = test_posthoc.tracked(sys.argv[1], 29, 1.0)


def truncate_and_exit(file):
    os.ftruncate(file, 20)
    os._exit(0)


os.fsync = truncate_and_exit
tracker.update()
