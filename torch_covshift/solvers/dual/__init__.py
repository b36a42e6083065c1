"""Solves over rows: (S K S + damping I) u = S y, with S = diag(sqrt w) and coefficients S u."""
