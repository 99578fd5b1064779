"""Where release 0.1.0 kept the type of a cell's initial state, for programs that import it."""

from nbgpudiag.sandbox.state.initial_state import InitialState

Outline = InitialState
