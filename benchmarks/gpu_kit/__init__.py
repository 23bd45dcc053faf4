"""The GPU check, packed for a machine with no network."""
