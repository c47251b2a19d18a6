"""The test of whether a point solves its problem. Minima, roots and KKT points all solve some ``F(w) = 0``.

- ``system``, ``stationary`` and ``kkt_system`` linearise ``F`` on the active set, equilibrate it and factor it;
- ``cone`` finds the variables that lie on a kink of the term with a zero multiplier;
- ``regular`` is the first stage, the Newton–Kantorovich test;
- ``matrix_free`` completes that stage for a Hessian that is too large to factor;
- ``degenerate`` is the second stage, for singular solutions and for large systems of equations;
- ``consistency`` tells whether a singular system has a solution;
- ``descent`` searches near a minimum for a lower value, along directions from ``lines``, ``flat`` and ``faces``;
- ``valley`` minimises across a curved valley, so that such a search can follow its floor;
- ``valley_slope`` tells whether that floor is level;
- ``small_equations`` solves the equations whose scale is too small for a Krylov method to notice;
- ``neighbours`` samples the residual near a root;
- ``plateau`` tells a set of solutions from an asymptote on which the function has underflowed;
- ``rounds`` runs Newton's method with both stages, and ``rule`` hands their verdict to the loop;
- ``convex`` and ``farkas`` hold the certificates of a convex program that need no factorisation.

In the formulas, ``δ`` is `Problem.accuracy`, ``eps`` is the machine precision, and ``|·|`` acts on each entry.
An equation's *terms* are the magnitudes that it sums, which set its rounding error. The *term* is the problem's `Term`.
The *candidate* is the solver's point, from which Newton's method starts.
A Jacobian is *stored* if it is formed and factored. Otherwise the solves are matrix-free.
The *null part* of a point is its component in the null space of the reduced Jacobian.
A *valley* runs along a direction of almost no curvature. Its *walls* are the directions across it.
Its *floor* is the curve of the minima across it, as in the Lyapunov–Schmidt reduction.
An *exact fit* is a point whose value is zero to within the accuracy, as in a zero-residual least-squares problem.
"""
