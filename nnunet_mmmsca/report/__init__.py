"""The report that compares cross-validated models: its summary, tables and figures."""
