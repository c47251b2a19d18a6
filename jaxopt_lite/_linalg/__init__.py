"""Krylov methods, factorisations and the checked solve."""
