"""The studies of experiments.py. Each has ``run(lab, exponents)``, which adds to the table and returns figures."""
