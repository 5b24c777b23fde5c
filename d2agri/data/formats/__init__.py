"""Readers and writers of label files, with one module per format."""
