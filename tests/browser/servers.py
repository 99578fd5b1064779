"""Real Jupyter servers on loopback, and kernels that have nbgpudiag installed outside the checkout."""

import fcntl
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import time
import urllib.request
import venv
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from front_end import PATIENCE_S, free_port

ROOT = Path(__file__).resolve().parents[2]
OLD = ROOT / ".venv-old-kernel"  # kept between test runs
OLD_PACKAGES = ["ipykernel>=6.29,<7", "ipython>=8.12,<9", "nest_asyncio", "decorator", "bokeh==3.4.*"]
SIMULATOR = ("LD_PRELOAD", "LD_LIBRARY_PATH")
FOR_THE_GPU = (*SIMULATOR, "SIMGPU_", "CUDA_", "TORCH_", "OMP_")  # a hub passes none of these on by itself
BLOCKED_PORT = 10080  # of the tests' ports, the one that browsers refuse to open
SETTINGS = {
    "expose_app_in_browser": True,
    "news_url": None,
    "check_for_updates_class": "jupyterlab.NeverCheckForUpdate",
    "extension_manager": "readonly",
}


def without_simulator():
    return {name: value for name, value in os.environ.items() if name not in SIMULATOR}


def browsable_port():
    port = free_port()
    return free_port() if port == BLOCKED_PORT else port


def run(*command):
    done = subprocess.run(command, env=without_simulator(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def pip(*arguments):
    run(sys.executable, "-m", "pip", "--disable-pip-version-check", *arguments)


def old_packages():
    """A folder with ipykernel 6, IPython 8 and the oldest Bokeh, to put in front of the installed ones."""
    OLD.mkdir(exist_ok=True)
    with (OLD / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # another worker may be installing them
        if not (OLD / "installed").exists():
            pip("install", "--no-deps", "--upgrade", "--target", OLD / "site-packages", *OLD_PACKAGES)
            (OLD / "installed").touch()
    return OLD / "site-packages"


def copy_source(source):
    """What a build needs, so that it leaves nothing in the checkout."""
    shutil.copytree(ROOT / "nbgpudiag", source / "nbgpudiag", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)


def build_wheel(source, folder):
    pip("wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", folder, source)
    return next(folder.glob("*.whl"))


def install(folder, how, *in_front):
    """A new environment, given nbgpudiag from a "wheel" or a "git" URL. It borrows torch and the rest from ours."""
    source, borrowed = folder / "source", folder / "borrowed" / "site-packages"
    copy_source(source)
    borrowed.mkdir(parents=True)
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "nbgpudiag" not in entry.name:
            (borrowed / entry.name).symlink_to(entry)
    venv.create(folder / "env", symlinks=True)
    python, packages = folder / "env" / "bin" / "python", next((folder / "env").glob("lib/*/site-packages"))
    (packages / "borrowed.pth").write_text("".join(f"{path}\n" for path in (*in_front, borrowed)))
    if how == "wheel":
        wanted = build_wheel(source, folder)
    else:
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Snapshot"]):
            run(*git, *step)
        wanted = f"git+file://{source}"
    run(python, "-I", "-m", "pip", "install", "--no-build-isolation", "--no-index", wanted)
    shutil.rmtree(source)
    assert {path.name.partition("-")[0] for path in packages.iterdir()} == {"borrowed.pth", "nbgpudiag"}
    return python


class Server:
    """A folder of notebooks and settings. Its kernel "python3" sees the GPU, and "plain" no simulated one."""

    def __init__(self, home, python=sys.executable):
        self.home, self.notebooks = home, home / "notebooks"
        self.python = python
        self.notebooks.mkdir()
        self.variables = {
            f"JUPYTER_{name}": str(home / name.lower()) for name in ("PATH", "CONFIG_DIR", "DATA_DIR", "RUNTIME_DIR")
        } | {"IPYTHONDIR": str(home / "ipython"), "JUPYTER_PREFER_ENV_PATH": "0"}
        gpu = {name: value for name, value in os.environ.items() if name.startswith(FOR_THE_GPU)}
        for name, variables in ("python3", gpu), ("plain", {}):
            argv = [str(python), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
            spec = {"argv": argv, "display_name": name, "language": "python", "env": variables}
            self._write(f"path/kernels/{name}/kernel.json", spec)
        server = {"ip": "127.0.0.1", "allow_root": True, "open_browser": False, "root_dir": str(self.notebooks)}
        server["jpserver_extensions"] = {"jupyter_lsp": False}
        config = {"ServerApp": server, "LabApp": SETTINGS, "JupyterNotebookApp": {"expose_app_in_browser": True}}
        config["MappingKernelManager"] = {"kernel_info_timeout": PATIENCE_S}
        self._write("config_dir/jupyter_server_config.json", config)
        news = "config_dir/lab/user-settings/@jupyterlab/apputils-extension/notification.jupyterlab-settings"
        self._write(news, {"fetchNews": "false", "checkForUpdates": False})

    def _write(self, name, content):
        (self.home / name).parent.mkdir(parents=True, exist_ok=True)
        (self.home / name).write_text(json.dumps(content))

    @contextmanager
    def _serving(self, command, port, ready):
        variables = without_simulator() | self.variables
        if self.python != sys.executable:
            variables.pop("PYTHONPATH", None)  # it may lead back to the checkout
        variables["PATH"] = f"{Path(command[0]).parent}{os.pathsep}{variables['PATH']}"
        with (self.home / "log").open("w") as log:
            process = psutil.Popen(command, cwd=self.home, env=variables, stdout=log, stderr=log)
        try:
            deadline = time.monotonic() + PATIENCE_S
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            while True:
                with suppress(OSError):
                    direct.open(f"http://127.0.0.1:{port}{ready}", timeout=5).close()
                    break
                assert process.poll() is None and time.monotonic() < deadline, (self.home / "log").read_text()
                time.sleep(0.2)
            yield self
        finally:
            for each in [process, *process.children(recursive=True)] if process.poll() is None else []:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
            process.wait()

    def jupyter(self, program, route, *options):
        """JupyterLab or Notebook, by itself."""
        port, token = browsable_port(), os.urandom(16).hex()
        self.base = f"http://127.0.0.1:{port}"
        self.route = route
        self.login = f"{self.base}/login?token={token}&next=/api/status"
        command = [str(program), f"--port={port}", "--port-retries=0", f"--IdentityProvider.token={token}", *options]
        return self._serving(command, port, "/api")

    def hub(self, folder):
        """JupyterHub behind its proxy."""
        port = browsable_port()
        self.base, self.route = f"http://127.0.0.1:{port}/user/student", "lab/tree"
        self.login = f"http://127.0.0.1:{port}/hub/login"
        hub = {"bind_url": f"http://127.0.0.1:{port}", "hub_bind_url": f"http://127.0.0.1:{free_port()}"}
        patience = {"http_timeout": PATIENCE_S, "start_timeout": PATIENCE_S}
        config = {
            "JupyterHub": hub | {"authenticator_class": "dummy", "spawner_class": "simple"},
            "Authenticator": {"allow_all": True},
            "ConfigurableHTTPProxy": {"api_url": f"http://127.0.0.1:{free_port()}"},
            "Spawner": {"environment": self.variables, "args": ["--allow-root"], "port": free_port(), **patience},
            "SimpleLocalProcessSpawner": {"home_dir_template": str(self.notebooks)},
        }
        self._write("hub.json", config)
        return self._serving([str(folder / "bin" / "jupyterhub"), "-f", "hub.json"], port, "/hub/api")
