"""Recording a program: when to take samples, `record`, `mark` and `find_leaks`."""
