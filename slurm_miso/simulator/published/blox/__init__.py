"""Blox (Agarwal et al., EuroSys 2024): rounds of three exchangeable stages, with free preemption."""
