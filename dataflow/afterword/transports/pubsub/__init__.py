"""The Pub/Sub transport. It uses raw protobuf messages: the library's wrappers cost ten times the CPU."""
