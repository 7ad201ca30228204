"""The programs other than `afterword` that the benchmarks run as subprocesses."""
