"""Readers and writers for images, video, cameras and spreadsheets."""
