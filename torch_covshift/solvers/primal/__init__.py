"""Solves over the features Phi of a basis: (Phi.T W Phi + damping I) beta = Phi.T W y."""
