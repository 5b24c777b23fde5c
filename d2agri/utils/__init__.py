"""File system, YAML, device, distributed, signal and progress utilities."""
