"""From files and datasets to tokens, and the order in which steps take them."""
