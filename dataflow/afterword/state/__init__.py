"""Durable state: collections over RocksDB, the state directory, savepoints and migrations."""
