"""Folders that outlive a test, for what several tests share."""

import atexit
import shutil
import tempfile
from pathlib import Path


def new_folder():
    folder = Path(tempfile.mkdtemp(prefix="xsp-model-"))
    atexit.register(shutil.rmtree, folder)
    return folder
