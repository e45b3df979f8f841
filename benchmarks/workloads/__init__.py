"""What is benchmarked. `scoreboard.py` lists the workloads; the other files hold kinds of work and their providers."""
