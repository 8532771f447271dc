"""Fits with absorbed factors, controls or counts: remove the nuisance from the rows, solve, and account for it."""
