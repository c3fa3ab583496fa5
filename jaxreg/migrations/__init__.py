"""Pickles of earlier releases."""
