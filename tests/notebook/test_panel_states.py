"""What real kernels send when a cell clears its output, when a page reloads, and once Bokeh draws."""

from contextlib import contextmanager
from unittest import mock
from uuid import uuid4

import pytest

IMPORTS = "import ipywidgets\nfrom IPython.display import HTML, clear_output, display\n"
FRAMES = {
    "of each kind": "clear_output(wait=True); print(i); display(HTML(f'<b>{i}</b>')); print('e', file=sys.stderr)",
    "no waiting": "clear_output(); [display(n) for n in range(4 - i)]",
    "a clear that comes last": "print(i); clear_output(wait=True)",
    "a display that is updated": "clear_output(); display('old', display_id=True).update(f'new {i}')",
    "more than the slots hold": "clear_output(); [display(n) for n in range(25)]; print('x' * 30_000)",
    "long text": "clear_output(); print(i, flush=True); print('x' * 30_000)",
}
CLICK = {"method": "custom", "content": {"event": "click"}}
ENDINGS = ("", "42", "1 / 0")


@contextmanager
def recording(kernel):
    messages, receive = [], kernel._receive
    with mock.patch.object(kernel, "_receive", lambda message: (messages.append(message), receive(message))):
        yield messages


def play(messages):
    """Yield a cell's outputs, as a front end holds them after each message."""
    outputs, is_clear_pending = [], False
    for message in messages:
        kind, content = message["msg_type"], message["content"]
        display_id = (content.get("transient") or {}).get("display_id")
        if kind == "clear_output":
            is_clear_pending = content["wait"]
            outputs = outputs if is_clear_pending else []
        elif kind == "update_display_data":
            outputs = [each | {"data": content["data"]} if each["id"] == display_id else each for each in outputs]
        elif kind in ("stream", "display_data", "execute_result", "error"):
            outputs, is_clear_pending = [] if is_clear_pending else outputs.copy(), False
            data = content.get("data") or {"text/plain": content.get("text") or content["ename"]}
            output = {"kind": content.get("name", kind), "data": data, "id": display_id}
            if kind == "stream" and outputs and outputs[-1]["kind"] == output["kind"]:
                output["data"] = {"text/plain": outputs.pop()["data"]["text/plain"] + content["text"]}
            outputs.append(output)
        yield outputs


def run_and_play(kernel, code):
    with recording(kernel) as messages:
        kernel.run(code)
    return list(play(messages))


def forms(outputs):
    return [(output["kind"], output["data"]) for output in outputs]


@pytest.mark.parametrize("frame", FRAMES)
def test_a_cell_that_clears_its_output_ends_as_a_plain_one_does(kernel, frame):
    for ending in ENDINGS:
        body = f"{IMPORTS}for i in range(4):\n    {FRAMES[frame]}\n{ending}"
        plain = run_and_play(kernel, body)[-1]
        live, static, *rest = run_and_play(kernel, f"%%gpudiag\n{body}")[-1]
        assert forms(rest) == forms(plain)
        assert "application/vnd.jupyter.widget-view+json" in live["data"]
        assert "nbg-static" in static["data"]["text/html"] and "snapshot" not in static["data"]["text/plain"]


def test_every_frame_is_shown_while_the_panel_is_displayed_only_at_the_first_and_the_last(kernel):
    frame = "clear_output(wait=True); print(f'{i}%\\r{i}!', flush=True); display(-i)"
    with recording(kernel) as messages:
        kernel.check(f"%%gpudiag\n{IMPORTS}for i in range(50):\n    {frame}")
    shown = [[output["data"]["text/plain"] for output in outputs[2:]] for outputs in play(messages)]
    assert all([f"{i}!\n", str(-i)] in shown for i in range(50))
    assert sum(message["msg_type"] == "clear_output" for message in messages) == 2
    assert kernel.value("'send' in vars(get_ipython().kernel.session)") is False


def test_an_output_widget_is_cleared_as_usual(kernel):
    body = "clear_output()\nwith ipywidgets.Output():\n    clear_output()\n    print('inside')"
    with recording(kernel) as messages:
        kernel.check(f"%%gpudiag\n{IMPORTS}{body}")
    pieces = [message["content"]["text"] for message in messages if message["msg_type"] == "stream"]
    assert "".join(pieces) == "inside\n"  # the kernel's flush timer may cut a line in two
    assert [message["content"] for message in messages].count({"wait": False}) == 1


def send_to_comm(kernel, comm_id, data):
    kernel.client.shell_channel.send(kernel.client.session.msg("comm_msg", {"comm_id": comm_id, "data": data}))


def test_a_busy_kernel_hears_that_bokeh_draws_and_answers_a_reloaded_page(kernel):
    def running_pictures():
        feeds = [state["value"] for state in kernel.widgets.values() if "<nbg-feed" in str(state.get("value"))]
        return "<img" in feeds[-1]

    kernel.check(f"{IMPORTS}image = ipywidgets.Image(value=b'bytes')")
    image_id = kernel.value("image.model_id")
    reply = kernel.send("%%gpudiag\nwhile True:\n    for x in loader:\n        step(x)")
    kernel.until(lambda: kernel.button("Stop"))
    assert running_pictures()
    drawn = [key for key, state in kernel.widgets.items() if "nbg-drawn" in state.get("_dom_classes", ())][-1]
    send_to_comm(kernel, drawn, CLICK)
    kernel.until(lambda: not running_pictures())

    comm_id = uuid4().hex
    with recording(kernel) as messages:
        send_to_comm(kernel, comm_id, {"method": "request_states"})
        [answer] = kernel.until(lambda: [each for each in messages if each["content"].get("comm_id") == comm_id])
    data = answer["content"]["data"]
    assert data["states"][kernel.button("Stop")]["state"]["description"] == "Stop"
    assert answer["buffers"][data["buffer_paths"].index([image_id, "state", "value"])] == b"bytes"
    kernel.until(running_pictures)
    kernel.click("Stop")
    kernel.finish(reply)

    kernel.widgets[kernel.until(lambda: kernel.button("Tune"))]["disabled"] = True  # as if the page had missed that
    kernel.check("events = []\nnote = lambda: events.append(1)\nget_ipython().events.register('pre_execute', note)")
    send_to_comm(kernel, drawn, CLICK)
    kernel.until(lambda: kernel.button("Tune"))
    assert kernel.value("get_ipython().events.unregister('pre_execute', note) or events") == [1]  # only this cell's
    kernel.widgets[drawn].clear()
    send_to_comm(kernel, drawn, {"method": "request_state"})  # as a page does whose first request timed out
    kernel.until(lambda: kernel.widgets[drawn])
    kernel.check("image.close()")
