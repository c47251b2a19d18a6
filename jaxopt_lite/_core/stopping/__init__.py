"""When a solve ends.

- ``rules`` is the interface of a stopping rule, and says what a numeric ``tol`` means;
- ``stall`` notices that the steps have stopped making progress;
- ``schedule`` decides when a costly check is worthwhile.

The rule for ``tol=None`` is in ``_certificate``.
"""
