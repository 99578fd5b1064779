"""What the live panel's widgets would send to a page."""

from contextlib import closing

from nbgpudiag.present import widgets
from nbgpudiag.present.ipywidgets_link import open_widgets
from nbgpudiag.record.model import Record
from nbgpudiag.record.results import Report


def test_an_update_renews_the_notice_of_silence_while_the_status_stays_the_same():
    sent = []
    with closing(widgets.PanelWidgets("id")) as view:
        for wall_s in 36_000.0, 36_010.0:  # both read "10 h, 0 steps"
            view.draw(Report(Record(wall_s=wall_s, outcome="running"), findings=()))
            values = [str(getattr(widget, "value", "")) for widget in open_widgets().values()]
            sent += [value for value in values if "No update for over a minute" in value]
    widgets.close_script()
    assert len(set(sent)) == len(sent) == 2
