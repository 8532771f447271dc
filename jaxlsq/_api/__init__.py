"""The entry points for arrays, and the results that callers hold."""
