"""Whether a point solves its problem. Minima, roots and KKT points all solve some ``F(w) = 0``.

- ``system`` and ``kkt_system`` linearise ``F`` on the active set, scale it and factor it;
- ``regular`` is the first stage, the test of Newton and Kantorovich;
- ``degenerate`` is the second, for what that cannot decide;
- ``descent`` and ``neighbours`` look round the point, for lower values and for larger residuals;
- ``plateau`` tells a set of solutions from a function that has faded into rounding;
- ``rounds`` runs the stages, and ``rule`` hands their verdict to the loop;
- ``convex`` and ``farkas`` hold what a convex program proves with no factor.
"""
