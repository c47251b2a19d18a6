"""Arrays, pytrees, tables and sparse matrices, and the checks on what users pass in."""
