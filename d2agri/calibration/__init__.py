"""Conversion from pixels to millimetres."""
