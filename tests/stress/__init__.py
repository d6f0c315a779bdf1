"""Scale and stress checks. Run them with scripts/stress."""
