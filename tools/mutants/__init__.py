"""Mutation testing: inject one fault into the compiler at a time, and check that a test fails."""
