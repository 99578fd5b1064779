"""An error in a DataLoader worker is reported by its real message and line."""

import pytest
import torch

import nbgpudiag


class Rows(torch.utils.data.Dataset):
    def __init__(self, error):
        self.error = error

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.read(depth=40)

    def read(self, depth):
        """The traceback is longer than any message that is kept whole, and begins with another error."""
        if depth % 2:
            return self.read(depth - 1)
        if depth:
            return self.read(depth - 1)
        try:
            return {}["first"]
        except KeyError as cause:
            raise self.error from cause


class RowError(Exception):
    pass


@pytest.mark.parametrize(
    ("error", "title"),
    [
        (ValueError("row 7:\n  no label"), "ValueError in DataLoader worker process 0: row 7: no label"),
        (KeyError("label"), "KeyError in DataLoader worker process 0: 'label'"),
        (RowError(), "RowError in DataLoader worker process 0"),
    ],
)
def test_the_report_leads_with_the_workers_own_error(error, title):
    loader = torch.utils.data.DataLoader(Rows(error), num_workers=1, multiprocessing_context="fork")
    with pytest.raises(type(error)), nbgpudiag.profile() as session:
        list(loader)
    [verdict] = session.run.report.findings
    assert (verdict.id, verdict.title) == ("error", title)
    assert verdict.location.source == "raise self.error from cause"
