"""Pictures for the case studies, and an imitation of a network drive to keep them on."""

import atexit
import select
import shutil
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw


def scratch_folder():
    """An empty folder on the local disk, removed when the kernel ends."""
    folder = Path(tempfile.mkdtemp(prefix="nbgpudiag-case-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def write_pictures(count, side):
    """A new folder of JPEGs named NUMBER_LABEL.jpg: circles (0) and squares (1) on noise."""
    folder, rng = scratch_folder(), np.random.default_rng(0)
    for number in range(count):
        picture = Image.fromarray(rng.integers(0, 96, (side, side, 3), np.uint8))
        draw, (x, y) = ImageDraw.Draw(picture), rng.integers(side // 8, 3 * side // 8, 2)
        (draw.rectangle if number % 2 else draw.ellipse)((x, y, x + side // 2, y + side // 2), fill="white")
        picture.save(folder / f"{number}_{number % 2}.jpg")
    return folder


def imitate_network_drive(folder, ms):
    """From now on, `Image.open` takes `ms` milliseconds longer for a file in `folder`.

    The files and the reads are real, and only the wait is added. As a patch on a library, it also reaches workers and
    the process of a what-if.
    """
    open_picture = Image.open

    def open_and_wait(*arguments, **options):
        picture = open_picture(*arguments, **options)
        opened = getattr(picture.fp, "name", "")  # under Local data, this is the copy
        if str(opened).startswith(str(folder)):
            select.select([], [], [], ms / 1000)  # `time.sleep` would rightly be reported as a pause
        return picture

    # A real drive waits in the operating system. With no source file, this wait too falls on the line that opens.
    open_and_wait.__code__ = open_and_wait.__code__.replace(co_filename="<network drive>")
    Image.open = open_and_wait
    return folder
