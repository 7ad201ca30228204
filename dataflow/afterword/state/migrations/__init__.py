"""Reads the data of earlier state formats, and converts it to the current one."""
