"""The main test of the panel, and the reports' layout, in Firefox. Pictures are left in screenshots/firefox/."""

import pytest
import test_lab
from test_layout import NARROW, WIDE, export_each_part, find_faults


@pytest.mark.gpu
def test_the_quick_start(firefox, lab):
    test_lab.test_the_quick_start(firefox, lab)


def test_each_part_fits(firefox, tmp_path):
    assert find_faults(firefox, export_each_part(tmp_path), (NARROW, WIDE)) == {}
