"""The sections that are folded below the verdict."""
