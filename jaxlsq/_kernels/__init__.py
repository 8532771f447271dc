"""The innermost loops, which alone differ by platform, and the arithmetic that they share."""
