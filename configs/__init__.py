"""The model and job configs, packaged as `d2agri.configs`."""
