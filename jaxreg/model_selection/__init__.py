"""Choosing the ridge penalty."""
