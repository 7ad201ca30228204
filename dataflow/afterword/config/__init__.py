"""Configuration: the `AFTERWORD_` environment variables and the TOML file."""
