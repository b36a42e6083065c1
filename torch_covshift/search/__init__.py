"""The search behind the one-call model: kernel families, trials on held-out rows, and their average."""
