"""The HTTP front end: the web console, the health check and the metrics.

Start with `app.py`. `auth.py` guards every request, and `worksheet.py`, `tables.py` and
`warehouses.py` each serve one section. The server renders all HTML from `templates/`. The script in
`static/` only fetches fragments, which are in `templates/parts/`, and puts them in the page.
"""
