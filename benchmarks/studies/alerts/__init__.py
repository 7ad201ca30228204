"""Monte Carlo studies of the guarantees of alerts and intervals, which run the production code."""
