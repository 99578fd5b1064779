"""The panel on servers that know nothing of it, with the package installed outside the checkout."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect
from servers import Server, install, old_packages
from tabs import ENDLESS, SETUP, Tab

pytestmark = pytest.mark.gpu


def stop_and_rerun(tab, environment, name):
    tab.open([SETUP, ENDLESS])
    tab.command("notebook:run-all-cells")
    tab.sees_chart_grow()
    expect(tab.panel).to_contain_text("What to do")
    tab.button("Stop").click()
    expect(tab.panel).to_contain_text("You pressed Stop")
    expect(tab.twin).to_be_hidden()
    tab.offer("More workers").dblclick()
    expect(tab.panel.locator(".nbg-result")).to_contain_text(re.compile(r"\d×|too uncertain"))
    assert tab.ask("print(len(run.experiments))") == "1"
    assert tab.ask("import nbgpudiag; print(nbgpudiag.__file__)").startswith(str(environment))
    tab.shoot(name, tab.page)


def test_jupyterhub_with_a_wheel_and_ipykernel_6(browser, need, tmp_path):
    hub, python = need("hub"), install(tmp_path, "wheel", old_packages())
    for unknown in "nbgpudiag", "bokeh", "ipywidgets":
        assert subprocess.run([hub / "bin/python", "-Ic", f"import {unknown}"], capture_output=True).returncode
    with Server(tmp_path, python).hub(hub) as server, Tab(browser, server) as tab:
        stop_and_rerun(tab, tmp_path, "hub")
        assert tab.ask("import ipykernel; print(ipykernel.version_info[0])") == "6"


def test_notebook_7_with_a_git_url(browser, tmp_path):
    program = Path(sys.executable).with_name("jupyter-notebook")
    with (
        Server(tmp_path, install(tmp_path, "git")).jupyter(program, "notebooks") as server,
        Tab(browser, server) as tab,
    ):
        stop_and_rerun(tab, tmp_path, "notebook-7")


def test_jupyterlab_with_no_widgets(browser, need, tmp_path):
    bare = need("hub") / "bin/jupyter-lab", "lab/tree", f"--LabApp.labextensions_path={tmp_path / 'none'}"
    with Server(tmp_path).jupyter(*bare) as server, Tab(browser, server) as tab:
        tab.open([SETUP, ENDLESS])
        tab.command("notebook:run-all-cells")
        expect(tab.twin).to_contain_text(re.compile("Snapshot after.*What to do", re.DOTALL))
        tab.command("notebook:interrupt-kernel")
        expect(tab.twin).to_contain_text("Interrupted after")
        tab.ask("run.what_if(cached_batch=True)")
        expect(tab.twin.locator(".nbg-result")).to_be_visible()
        assert not tab.panel.count()
        tab.shoot("bare", tab.page.locator(".jp-Cell").nth(1))
