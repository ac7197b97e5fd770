"""Options, policies, settings and identity: pure, and checked once."""
