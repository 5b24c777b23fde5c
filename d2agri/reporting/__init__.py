"""Rendering of results as tables, workbooks, overlays and HTML pages."""
