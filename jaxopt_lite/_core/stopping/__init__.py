"""When a solve ends.

``rules`` says what ``tol`` means. The default rule, ``automatic``, and the loop use four parts:

- ``stall`` notices that the steps have stopped making progress;
- ``schedule`` decides when a costly check is worthwhile;
- ``certificate`` decides whether a point is a minimum, from the Newton step of ``newton_step``;
- ``escape`` looks for a lower point where that step cannot see one, as at a saddle.
"""
