"""Methods for a smooth function plus any term."""
