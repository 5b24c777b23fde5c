# Only the interpreter. The libraries are in pyproject.toml.
name: d2agri
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  - pip
