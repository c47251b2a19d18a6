"""The problem, the loop and the derivative rule: the parts that every solver shares."""
