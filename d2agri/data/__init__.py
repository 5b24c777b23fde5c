"""Datasets, label formats, augmentation, loading and synthetic scenes."""
