"""Checking gradients against finite differences, and finding where NaNs come from."""
