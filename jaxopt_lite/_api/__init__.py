"""The entry points: check the inputs, solve, and differentiate."""
