"""The script that draws the live charts. Owns our use of Bokeh, together with assets/panel.js.

The charts are built in the browser, so the kernel never pays for importing Bokeh: it only reads BokehJS from the
installed package. The place of those files is not part of Bokeh's public interface.
"""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path

_BOKEHJS_FOLDER = Path("server", "static", "js")
_BOKEHJS_FILES = ("bokeh.min.js", "bokeh-api.min.js")
_ASSETS = Path(__file__).with_name("assets")
_OUR_FILES = ("panel.js", "buttons.js", "states.js")


def build_script() -> str:
    """Join BokehJS and our own files into a script that runs once a page.

    BokehJS installs itself on `this`. Giving it an object of its own keeps it apart from the user's `window.Bokeh`.
    """
    ours = [_ASSETS / name for name in _OUR_FILES]
    files = [*_find_bokehjs(), *ours]
    code = "\n;".join(file.read_text("utf-8") for file in files)
    return f'if (!customElements.get("nbg-charts")) (function () {{\n{code}\n}}).call({{}});'


def _find_bokehjs() -> list[Path]:
    spec = find_spec("bokeh")
    if not spec or not spec.origin:
        raise ModuleNotFoundError("No module named 'bokeh'")
    folder = Path(spec.origin).parent / _BOKEHJS_FOLDER
    return [folder / name for name in _BOKEHJS_FILES]
