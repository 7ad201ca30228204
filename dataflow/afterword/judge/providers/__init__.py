"""The built-in judge providers. To add one, write its module and add an entry to `registry.PROVIDERS`."""
