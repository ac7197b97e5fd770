"""Reads and checks options, policies and settings, and works out a call's identity. No I/O."""
