"""The rules: each looks at a record and gives the findings that it has evidence for."""
