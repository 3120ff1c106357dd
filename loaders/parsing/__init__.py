"""Parsers that convert a column of cells to ids, amounts, timestamps or other properties."""
