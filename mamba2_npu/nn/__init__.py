"""The Mamba2 block and what it is made of."""
