"""What a rerun cannot do: write where it is not redirected, send anything, or ask for input."""

import http.server
import multiprocessing.connection
import os
import socket
import threading
from pathlib import Path

import pytest
from fingerprints import MEASURED, traceless

from nbgpudiag.sandbox.effects import subprocesses
from nbgpudiag.sandbox.process import landlock

pytestmark = pytest.mark.usefixtures("quick")
needs_landlock = pytest.mark.skipif(landlock.version() < landlock.NETWORK_VERSION, reason="needs Landlock's version 4")


class Recording(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.command, self.path))
        body = b"7" if self.command == "GET" else b""
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Connection", "close")
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_PUT = do_POST = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def server(notebook, monkeypatch):
    """A web server on loopback that notes its requests. The cell has its address as URL and PORT."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Recording) as made:
        made.requests = []
        threading.Thread(target=made.serve_forever, daemon=True).start()
        notebook.variables.update(PORT=made.server_port, URL=f"http://127.0.0.1:{made.server_port}")
        yield made
        made.shutdown()


@pytest.mark.slow
@pytest.mark.places("no-landlock", "kernel")
def test_an_upload_is_refused(notebook, server):
    setup = """
        import boto3
        keys = {"aws_access_key_id": "mock", "aws_secret_access_key": "mock"}
        s3 = boto3.client("s3", endpoint_url=URL, region_name="us-east-1", **keys)
    """
    notebook.loop(setup, "if i == 1: torch.save(i, 'last.pt'); s3.upload_file('last.pt', 'bucket', 'last.pt')")
    reason = traceless(notebook, ["refused"]).reason
    assert server.requests == [("PUT", "/bucket/last.pt")]
    assert "line 5" in reason and "A rerun sends nothing" in reason


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "words"),
    [
        ("requests.post(URL + '/hook/secret', json={})", "line 5 sends data over the network (POST /hook…)"),
        ("requests.get(URL + '/ping')", "line 5 calls a web address and ignores the answer"),
        ("urllib.request.urlopen(URL + '/ping')", "ignores the answer"),
        ("httpx.put(URL + '/a', content=b'1', timeout=None)", "sends data"),
        ("socket.create_connection(('127.0.0.1', PORT)).sendall(b'PUT /a HTTP/1.0\\r\\n\\r\\n')", "sends data"),
    ],
)
def test_a_webhook_does_not_fire(notebook, server, call, words):
    notebook.loop("import httpx, requests, socket, urllib.request", f"if i == 1: {call}")
    assert words in traceless(notebook, ["refused"]).reason
    assert len(server.requests) == 1


def test_what_a_background_thread_sends_is_blocked_and_noted(notebook, server):
    setup = """
        import contextlib, requests
        def report():
            with contextlib.suppress(Exception): requests.post(URL)
    """
    notebook.loop(setup, before="thread = threading.Thread(target=report); thread.start(); thread.join()")
    assert "Blocked in the background: Cell 2, line 3 sends data" in traceless(notebook).reason
    assert len(server.requests) == 1


def test_datagrams_and_local_sockets_are_refused(notebook):
    with socket.socket(socket.AF_UNIX) as listener, socket.socket(type=socket.SOCK_DGRAM) as collector:
        listener.bind("service")
        listener.listen()
        collector.bind(("127.0.0.1", 0))
        notebook.variables["ADDRESS"] = collector.getsockname()
        notebook.loop("import socket", before="socket.socket(socket.AF_UNIX).connect('service')")
        assert "through the socket 'service'" in traceless(notebook, ["refused"]).reason
        notebook.loop(before="socket.socket(type=socket.SOCK_DGRAM).sendto(b'loss:1', ADDRESS)")
        assert "sends data" in traceless(notebook, ["refused"]).reason


@pytest.mark.parametrize("send", ["sendto(b'loss:1', 'service')", "sendmsg([b'loss:1'], [], 0, 'service')"])
def test_a_datagram_to_a_local_socket_is_refused(notebook, send):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as service:
        service.bind("service")
        service.setblocking(False)
        notebook.loop("import socket", before=f"socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).{send}")
        assert service.recv(99) == b"loss:1"
        assert "through the socket 'service'" in traceless(notebook, ["refused"]).reason
        with pytest.raises(BlockingIOError):
            service.recv(99)


@pytest.mark.slow
@pytest.mark.places("process", "kernel")
def test_data_is_streamed_over_http(notebook, server):
    setup = """
        import requests
        class Remote(TensorDataset):
            def __getitem__(self, index):
                assert session.get(f"{URL}/{index}").text == "7"
                return super().__getitem__(index)
        session = requests.Session()
        loader = DataLoader(Remote(*data.tensors), 4)
    """
    notebook.loop(setup)
    traceless(notebook, num_workers=1)
    assert len(server.requests) > 96 and {method for method, _ in server.requests} == {"GET"}


@needs_landlock
@pytest.mark.places("process", extra=[])
def test_the_system_blocks_an_unknown_native_writer(notebook):
    writing = "pyarrow.fs.LocalFileSystem().open_output_stream(os.path.abspath('weights')).write(os.urandom(9))"
    notebook.loop("import pyarrow.fs", writing)
    reason = traceless(notebook, ["refused"]).reason
    assert "line 5 writes" in reason and str(Path("weights").resolve()) in reason and "Move that line" in reason


@needs_landlock
@pytest.mark.places("process", extra=[])
def test_the_system_blocks_deleting_truncating_connecting_and_signalling(notebook, server):
    attempts = """
        if os.getpid() != KERNEL:
            libc = ctypes.CDLL(None)
            assert libc.unlink(b"data") == libc.truncate(b"data", 0) == libc.rename(b"data", b"other") == -1
            address = struct.pack("=H", socket.AF_INET) + struct.pack("!H4B8x", PORT, 127, 0, 0, 1)
            assert libc.connect(libc.socket(socket.AF_INET, socket.SOCK_STREAM, 0), address, len(address)) == -1
            assert libc.kill(KERNEL, 0) == -1 or not SCOPES_SIGNALS
    """
    notebook.variables["SCOPES_SIGNALS"] = landlock.version() >= landlock.SIGNAL_VERSION
    notebook.loop("import ctypes, socket, struct; KERNEL = os.getpid(); Path('data').write_text('1')", before=attempts)
    traceless(notebook)


@pytest.mark.places("no-landlock", extra=[])
def test_the_user_is_told_of_a_system_without_landlock(notebook):
    from nbgpudiag.whatif.offers import invitation

    run = notebook.loop()
    assert "no Landlock" in invitation(run.record, run.start)
    assert "no Landlock" in traceless(notebook).reason


@pytest.mark.places("process", "kernel")
def test_input_ends_the_rerun_at_once(notebook):
    asking = "while ASK:\n    try: input('Name: ')\n    except: pass"
    notebook.loop("ASK = False", before=asking)
    assert "line 3 asks for input" in traceless(notebook, ["refused"], variables={"ASK": True}).reason


@pytest.mark.slow
@pytest.mark.places("process", "kernel")
def test_a_script_reruns_and_its_error_is_shown(notebook):
    Path("train.py").write_text(
        "import sys, torch\n"
        "net = torch.nn.Linear(4, 1)\n"
        "for x in torch.utils.data.DataLoader(torch.randn(96, 4), int(sys.argv[1])):\n"
        "    net(x.view(-1, 4)).sum().backward()\n"
        "    assert len(x) < 16, 'too many rows'\n"
        "    torch.save(net, 'net.pt')\n"
    )
    notebook.profile("!echo starting\n%run train.py 4")
    assert traceless(notebook, MEASURED, batch_size=8).speedup
    reason = traceless(notebook, ["failed"], batch_size=16).reason
    assert "train.py, line 5, raised AssertionError: too many rows" in reason


@pytest.mark.places("process", extra=[])
def test_a_python_without_files_in_memory_reruns_beside_an_open_log(notebook, monkeypatch, tmp_path):
    """conda's builds are such, and a kernel always has its history open for writing."""
    (tmp_path / "sitecustomize.py").write_text("import os\nvars(os).pop('memfd_create', None)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delattr(os, "memfd_create", raising=False)
    notebook.loop(
        "log = os.open('log.txt', os.O_WRONLY | os.O_CREAT)",
        "os.write(log, b'.')\nassert not hasattr(os, 'memfd_create')",
    )
    assert traceless(notebook, MEASURED, batch_size=8).speedup
    assert Path("log.txt").read_text() == "." * 24


@pytest.mark.places("kernel", extra=[])
def test_the_kernels_folder_for_sockets_outlasts_a_rerun_that_first_needs_it(notebook, monkeypatch):
    run_helper = "if HELPER: multiprocessing.connection.Listener().close()"
    notebook.loop("import multiprocessing.connection; HELPER = False", before=run_helper)
    monkeypatch.delitem(multiprocessing.current_process()._config, "tempdir", raising=False)
    traceless(notebook, variables={"HELPER": True})
    with multiprocessing.connection.Listener() as listener:
        assert Path(listener.address).is_socket()


@pytest.mark.places("process", extra=[])
def test_a_crash_is_a_failure(notebook):
    notebook.loop("import ctypes; CRASH = False", "CRASH and ctypes.string_at(0)")
    assert "Segmentation fault" in traceless(notebook, ["failed"], variables={"CRASH": True}).reason


@pytest.mark.places("kernel", extra=[])
@pytest.mark.parametrize(
    ("command", "reads"),
    [
        ("nvidia-smi", True),
        ("nvidia-smi --query-gpu=name --format=csv | head -1", True),
        ("git rev-parse HEAD", True),
        ("nvidia-smi -pl 100", False),
        ("echo a > b", False),
        ("ls; rm a", False),
        ("cat a | tee b", False),
        ("git push", False),
    ],
)
def test_only_commands_that_read_are_allowed(command, reads):
    assert subprocesses._only_reads(command) == reads
