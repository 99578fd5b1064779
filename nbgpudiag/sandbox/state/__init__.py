"""What a cell started from: its variables, the settings of the process, and what it changed in libraries."""
