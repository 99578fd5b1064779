"""Remake docs/panel.png: AlexNet on JPEGs behind a slow mount, after one click on More workers.

PYTHONPATH=tests:tests/notebook tests/simgpu/simgpu .venv/bin/python tests/browser/screenshot.py
"""

import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import slowfs
import tabs
from servers import ROOT, Server

os.environ["SIMGPU_TFLOPS"] = "0.5"  # a slow card, so that every phase shows
slow = Path(tempfile.gettempdir(), "galaxies")
slow.mkdir(exist_ok=True)
workload = (ROOT / "tests/workloads/galaxies_on_network_drive.py").read_text()
*_, setup, train = re.split(r"^# %% \w+\n", workload, flags=re.MULTILINE)
with (
    tempfile.TemporaryDirectory() as home,
    tempfile.TemporaryDirectory() as local,
    slowfs.mounted(Path(local), slow, 3),
    Server(Path(home)).jupyter(Path(sys.executable).with_name("jupyter-lab"), "lab/tree") as server,
    tabs.chromium(shutil.which("chromium") or shutil.which("chromium-browser")) as browser,
    tabs.Tab(browser, server, scale=1.5) as tab,
):
    names = "%load_ext nbgpudiag\nfrom pathlib import Path\nDEVICE = 'cuda'\n"
    names += f"LOCAL, SLOW = Path({local!r}), Path({str(slow)!r})"
    tab.open([names, setup, f"%%gpudiag\n{train}"])
    for cell in range(3):
        tab.run(cell)
    print(tab.what_if("More workers").inner_text())
    tab.page.mouse.move(0, 0)
    tab.panel.screenshot(path=ROOT / "docs" / "panel.png")
slow.rmdir()
