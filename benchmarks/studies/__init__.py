"""Experiments that each have a separate command: python -m benchmarks.studies.<name>"""
