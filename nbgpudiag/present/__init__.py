"""Showing a report: as text, as Markdown, as static HTML and as the live panel's widgets.

`summary`, `figures`, `phases`, `what_ifs`, `charts` and `sections` decide what is said. `text`, `markdown`, `html`,
`svg` and `widgets` lay that out, so that every form of a report says the same.
"""
