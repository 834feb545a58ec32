"""Takes a token tree through the layers of a hybrid model that mix tokens by convolution or recurrence."""
