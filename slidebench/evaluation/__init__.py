"""The stages of a run: plan, prepare, design, fit, score and record."""
