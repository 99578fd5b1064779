"""Which variables a cell with magics is taken to read."""

from nbgpudiag.sandbox.state.reach import names_in


def test_a_magics_arguments_may_name_variables_but_its_own_name_is_none():
    """`%%gpudiag -o run` above `%run` binds a variable of the magic's name."""
    code = compile("get_ipython().run_line_magic('run', 'train.py --lr $rate')", "<cell>", "exec")
    assert "rate" in names_in(code).read
    assert "run" not in names_in(code).read
