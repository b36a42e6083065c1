"""The exact fit to within 1e-3 in linear time, where the kernel matrix has low numerical rank.

The system is solved with K replaced by its Nyström approximation N on well-chosen centres. That gives a coefficient
a_i = w_i (y_i - f(x_i)) / damping for every row, and the fit is then k(z, x) a with the true kernel. Its distance from
the exact fit is the exact fit to the labels (K - N) a, which `certificate` measures with the true kernel on a sample.
"""
