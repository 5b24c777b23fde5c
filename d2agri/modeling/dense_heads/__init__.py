"""Heads and losses of single-stage detectors."""
