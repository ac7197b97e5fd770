"""The benchmarks' own tests run under the network guard, as all others do."""

from harness import network_guard

network_guard.enforce()
