"""Where the rows of each fit are, and how terms are summed over them."""
