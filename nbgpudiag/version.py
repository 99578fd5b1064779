"""The package's version, which the build and every record read."""

__version__ = "0.2.0"
