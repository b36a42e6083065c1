"""The machine that a computation runs on: precision settings, memory, threads, ranks and the terminal."""
