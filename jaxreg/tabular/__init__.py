"""Conversion of named columns and formulas to the arrays of a regression."""
