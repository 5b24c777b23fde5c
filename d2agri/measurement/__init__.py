"""Contours, morphometry and color of instances."""
