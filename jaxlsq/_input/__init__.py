"""What callers hand in: checked, given canonical shapes and split into exact words."""
