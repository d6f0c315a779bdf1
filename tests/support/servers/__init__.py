"""Servers on loopback, for the tests and benchmarks of remote sources and outputs."""
