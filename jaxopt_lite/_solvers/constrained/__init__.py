"""Methods for general constraints and quadratic programs."""
