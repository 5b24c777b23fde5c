"""`d2agri review`: a local web page for checking and correcting results, and for training on the corrections."""
