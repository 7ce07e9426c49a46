"""Metrics and paired statistics. Arrays and tables in, tables out."""
