"""Readers of file formats, which return cells without interpreting them."""
