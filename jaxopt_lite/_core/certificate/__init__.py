"""Whether a point solves its problem. Minima, roots and KKT points all solve some ``F(w) = 0``.

- ``system`` linearises ``F`` on the active set, scales it and factors it;
- ``regular`` is the first stage, the test of Newton and Kantorovich;
- ``degenerate`` is the second, for what that cannot decide;
- ``descent`` and ``neighbours`` look round the point, for lower values and for larger residuals;
- ``rule`` runs the stages for the loop.
"""
