"""Model files, model metadata, format migrations and model zoo weights."""
