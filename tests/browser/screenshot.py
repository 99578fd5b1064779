"""Remake the pictures of the README and the docs, from JupyterLab on the simulated GPU.

PYTHONPATH=.:tests:tests/notebook tests/simgpu/simgpu .venv/bin/python tests/browser/screenshot.py [NAME...]

The names are panel, tutorial and layers.
It needs Chromium, and FUSE for the README's panel. The pictures show real timings, so use an idle machine.
"""

import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import slowfs
import tabs
from playwright.sync_api import expect
from servers import ROOT, Server

DOCS = ROOT / "docs"
CARD_TFLOPS = 0.5  # a slow card, so that every phase of AlexNet shows
TUTORIAL_CARD_TFLOPS = 0.001  # far slower, as the tutorial's model is tiny enough to run on a CPU too
OPEN_MS = 3  # the slow mount's delay for each file
MARGIN_PX = 8
TRANSFORMER = """%load_ext nbgpudiag
import torch
from torch import nn

class Classifier(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.embed = nn.Embedding(8000, 512).requires_grad_(False)
        self.encoder = nn.TransformerEncoder(block, num_layers=12)
        self.head = nn.Linear(512, 2)

    def forward(self, tokens):
        return self.head(self.encoder(self.embed(tokens)).mean(1))

model = Classifier(nn.TransformerEncoderLayer(512, 8, batch_first=True)).cuda()
optimizer = torch.optim.AdamW(model.parameters())
batches = [(torch.randint(8000, (16, 128)).cuda(), torch.randint(2, (16,)).cuda())] * 40"""
TRAINING = """%%gpudiag
for tokens, labels in batches:
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(tokens), labels).backward()
    optimizer.step()"""


def draw_panel(tab):
    """docs/panel.png: AlexNet on JPEGs behind a slow mount, after one click on More workers."""
    workload = (ROOT / "tests/workloads/galaxies_on_network_drive.py").read_text()
    *_, setup, train = re.split(r"^# %% \w+\n", workload, flags=re.MULTILINE)
    slow = Path(tempfile.gettempdir(), "galaxies")  # the picture shows this path
    slow.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as local, slowfs.mounted(Path(local), slow, OPEN_MS):
        names = "%load_ext nbgpudiag\nfrom pathlib import Path\nDEVICE = 'cuda'\n"
        names += f"LOCAL, SLOW = Path({local!r}), Path({str(slow)!r})"
        tab.open([names, setup, f"%%gpudiag\n{train}"])
        set_card_speed(tab, CARD_TFLOPS)
        for cell in range(3):
            tab.run(cell)
        measure(tab, "More workers")
        save(tab, "panel.png", tab.panel, tab.panel)
    slow.rmdir()


def draw_tutorial(tab):
    """docs/tutorial/: the cells of docs/tutorial.md, used as its text says."""
    text = (DOCS / "tutorial.md").read_text()
    setup, train, edit = re.findall(r"^```python\n(.*?)\n```", text, flags=re.MULTILINE | re.DOTALL)
    tab.open([setup, train])
    set_card_speed(tab, TUTORIAL_CARD_TFLOPS)
    cell = tab.page.locator(".jp-CodeCell").last
    phases = tab.panel.locator(".nbg-phases")

    tab.run(0)
    profile(tab, train)
    save(tab, "tutorial/verdict.png", cell, phases)

    result = measure(tab, "More workers")
    save(tab, "tutorial/what-if.png", tab.panel.locator(".nbg-heading"), result)

    kept_line = result.locator(".nbg-snippet pre").inner_text()
    train = re.sub(r"^loader = .*$", kept_line, train, flags=re.MULTILINE)
    profile(tab, train)

    tab.edit_box().fill(edit)
    result = measure(tab, "Measure this edit")
    save(tab, "tutorial/edit.png", tab.panel.locator(".nbg-edit"), result)

    kept_line = result.locator(".nbg-snippet pre").inner_text()
    profile(tab, re.sub(r"^ +weights = .*$", kept_line, train, flags=re.MULTILINE))
    save(tab, "tutorial/fixed.png", cell, phases)


def draw_layers(tab):
    """docs/layers.png: a transformer with a frozen embedding, after one click on By layer."""
    tab.open([TRANSFORMER, TRAINING])
    tab.run(0)
    tab.run(1)
    tab.offer("By layer").click()
    picture = tab.panel.locator(".nbg-layers")
    expect(picture).to_be_visible()
    save(tab, "layers.png", tab.panel.locator(".nbg-sections > details[open] > p").first, picture)


def set_card_speed(tab, tflops):
    """Call it before the kernel imports PyTorch."""
    tab.ask(f"import os; os.environ['SIMGPU_TFLOPS'] = '{tflops}'")


def profile(tab, source):
    """Run the second cell with this source, and wait for its final report."""
    tab.run(1, source)
    expect(tab.button("Tune")).to_be_enabled()
    print(tab.panel.locator(".nbg-verdict").inner_text(), flush=True)
    print(*tab.page.locator("[data-mime-type$='stderr']").all_inner_texts(), flush=True)


def measure(tab, button):
    """Click a what-if's button, and return the result's element. Exits unless it is faster."""
    result = tab.what_if(button)
    if "nbg-undecided" in result.get_attribute("class"):
        print(result.inner_text(), flush=True)
        tab.button("Measure longer").click()
        expect(tab.panel.locator(".nbg-result")).to_have_count(2)
        expect(tab.button("Tune")).to_be_enabled()
    print(result.inner_text(), flush=True)
    if "nbg-faster" not in result.get_attribute("class"):
        sys.exit(f"{button}: not faster. Is the machine busy?")
    return result


def save(tab, name, first, last):
    """Save the part of the page from the top of `first` to the bottom of `last`, as wide as the wider one."""
    first.evaluate("element => { element.style.scrollMarginTop = '40px'; element.scrollIntoView() }")
    tab.page.mouse.move(0, 0)
    tab.page.wait_for_timeout(1000)  # for the scrolling, and Bokeh's next frame
    top = first.bounding_box()
    bottom = last.bounding_box()
    widest = max(top, bottom, key=lambda box: box["width"])
    clip = {
        "x": widest["x"] - MARGIN_PX,
        "y": top["y"] - MARGIN_PX,
        "width": widest["width"] + 2 * MARGIN_PX,
        "height": bottom["y"] + bottom["height"] - top["y"] + 2 * MARGIN_PX,
    }
    tab.page.screenshot(path=DOCS / name, clip=clip)


def main():
    pictures = {"tutorial": draw_tutorial, "panel": draw_panel, "layers": draw_layers}
    chosen = [pictures[name] for name in sys.argv[1:] or pictures]
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # idle threads of PyTorch would spin on the workers' cores
    with (
        tempfile.TemporaryDirectory() as home,
        Server(Path(home)).jupyter(Path(sys.executable).with_name("jupyter-lab"), "lab/tree") as server,
        tabs.chromium(shutil.which("chromium") or shutil.which("chromium-browser")) as browser,
    ):
        for draw in chosen:
            with tabs.Tab(browser, server, scale=1.5) as tab:
                draw(tab)


if __name__ == "__main__":
    main()
