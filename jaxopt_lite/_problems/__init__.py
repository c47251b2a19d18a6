"""The kinds of problem: what each measures at a point, and the condition that its solution meets."""
