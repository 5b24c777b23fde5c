"""Synthetic images with exact labels: copy-paste scenes for `d2agri compose`, and procedural scenes."""
