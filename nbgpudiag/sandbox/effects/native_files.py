"""Libraries' functions whose native code opens a file itself. A rerun redirects their path."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple
from urllib.parse import unquote

from nbgpudiag.sandbox.effects.file_overlay import Overlay
from nbgpudiag.sandbox.effects.scope import call_outside

AS_CALLED = "as called"  # the mode is the argument `mode`, which follows the path
IF_SHARED = "if shared"  # it is written through if the argument `shared`, which follows the path, is true
DATABASE = "database"  # it is read and written, and may be a folder or a `file:` URI


class NativeFile(NamedTuple):
    """A function that takes a path, and what it does to the file."""

    module: str
    function: str
    position: int  # of the path among the arguments
    keyword: str  # of the path, or "" if it has none
    mode: str  # "r", "w", or one of the three above


_IN_MEMORY_OR_READ_ONLY = re.compile(r"^file::memory:|[?&](mode=(ro|memory)|immutable=1)")  # SQLite's URIs
_POLARS_FORMATS = ("parquet", "csv", "ipc", "ipc_stream", "ndjson", "json", "avro")
NATIVE_FILES = (
    NativeFile("torch._C", "PyTorchFileWriter.__init__", 1, "file_name", "w"),  # torch.save, export and package
    NativeFile("torch._C", "PyTorchFileReader.__init__", 1, "file_name", "r"),
    NativeFile("torch._C", "ScriptModule.save", 1, "filename", "w"),
    NativeFile("torch._C", "ScriptModule._save_for_mobile", 1, "filename", "w"),
    NativeFile("torch._C", "ScriptFunction.save", 1, "filename", "w"),
    NativeFile("torch._C", "import_ir_module", 1, "", "r"),
    NativeFile("torch.serialization", "load", 0, "f", "r"),  # with `mmap`, native code opens it again
    NativeFile("torch", "from_file", 0, "filename", IF_SHARED),
    NativeFile("torch.storage", "UntypedStorage.from_file", 0, "filename", IF_SHARED),
    NativeFile("torch.autograd.profiler", "profile.export_chrome_trace", 1, "path", "w"),
    NativeFile("torchvision.io.image", "write_file", 0, "filename", "w"),
    NativeFile("torchvision.io.image", "read_file", 0, "path", "r"),
    NativeFile("safetensors", "serialize_file", 1, "filename", "w"),
    NativeFile("safetensors", "safe_open", 0, "filename", "r"),
    NativeFile("tokenizers", "Tokenizer.save", 1, "path", "w"),
    NativeFile("tokenizers.models", "Model.save", 1, "folder", "w"),
    NativeFile("pyarrow.parquet", "ParquetWriter.__init__", 1, "where", "w"),
    NativeFile("pyarrow.parquet", "read_table", 0, "source", "r"),
    NativeFile("pyarrow.feather", "write_feather", 1, "dest", "w"),
    NativeFile("pyarrow.csv", "write_csv", 1, "output_file", "w"),
    NativeFile("pyarrow.csv", "CSVWriter", 0, "sink", "w"),
    NativeFile("pyarrow.orc", "ORCWriter.__init__", 1, "where", "w"),
    NativeFile("pyarrow.dataset", "write_dataset", 1, "base_dir", "w"),
    NativeFile("pyarrow.ipc", "RecordBatchFileWriter.__init__", 1, "sink", "w"),
    NativeFile("pyarrow.ipc", "RecordBatchStreamWriter.__init__", 1, "sink", "w"),
    NativeFile("pyarrow", "OSFile", 0, "path", AS_CALLED),  # pandas' `to_parquet`
    NativeFile("pyarrow", "create_memory_map", 0, "path", "w"),
    NativeFile("pyarrow", "output_stream", 0, "source", "w"),
    NativeFile("pyarrow", "memory_map", 0, "path", AS_CALLED),
    NativeFile("h5py", "File.__init__", 1, "name", AS_CALLED),
    NativeFile("tables", "File.__init__", 1, "filename", AS_CALLED),  # pandas' `to_hdf`
    NativeFile("netCDF4", "Dataset", 0, "filename", AS_CALLED),
    NativeFile("soundfile", "SoundFile.__init__", 1, "file", AS_CALLED),
    NativeFile("cv2", "imwrite", 0, "filename", "w"),
    NativeFile("cv2", "imread", 0, "filename", "r"),
    NativeFile("cv2", "VideoWriter", 0, "filename", "w"),
    NativeFile("sqlite3", "connect", 0, "database", DATABASE),
    *(NativeFile("polars", f"DataFrame.write_{kind}", 1, "file", "w") for kind in _POLARS_FORMATS),
    *(NativeFile("polars", f"LazyFrame.sink_{kind}", 1, "path", "w") for kind in _POLARS_FORMATS),
    *(NativeFile("polars", f"read_{kind}", 0, "source", "r") for kind in _POLARS_FORMATS),
)


def redirected(native: NativeFile, original: Callable[..., Any], overlay: Overlay) -> Callable[..., Any]:
    """Return a form of `original` whose path goes through the overlay."""

    def call(*given: Any, **kwargs: Any) -> Any:
        args = list(given)
        mode = _mode_of_call(native, args, kwargs)
        if len(args) > native.position:
            args[native.position] = call_outside(_locate, overlay, args[native.position], mode)
        elif native.keyword in kwargs:
            kwargs[native.keyword] = call_outside(_locate, overlay, kwargs[native.keyword], mode)
        return original(*args, **kwargs)

    return call


def _mode_of_call(native: NativeFile, args: list[Any], kwargs: dict[str, Any]) -> Any:
    next_position = native.position + 1
    after_path = args[next_position] if len(args) > next_position else None
    if native.mode == AS_CALLED:
        return kwargs.get("mode", after_path) or "r"
    if native.mode == IF_SHARED:
        return "r+" if kwargs.get("shared", after_path) else "r"
    return native.mode


def _locate(overlay: Overlay, path: Any, mode: str) -> Any:
    if mode == DATABASE:
        return _locate_database(overlay, path)
    if isinstance(path, str) and "://" in path:
        if mode != "r":  # native code would upload it. A local file takes its place
            return overlay.writable(re.sub(r"\W+", "_", path))
        return path
    return overlay.for_mode(path, mode)


def _locate_database(overlay: Overlay, path: Any) -> Any:
    if isinstance(path, str):
        if path in ("", ":memory:") or _IN_MEMORY_OR_READ_ONLY.search(path):
            return path
        if path.startswith("file:"):
            name, mark, options = path.removeprefix("file:").partition("?")
            return f"file:{_locate_database(overlay, unquote(name))}{mark}{options}"
    overlay.writable(f"{path}-wal", keep=True)  # it may hold the latest transactions
    return overlay.writable(path, keep=True)
