"""Working inside the user's process without disturbing it: patches, error boundaries, and finding their code."""
