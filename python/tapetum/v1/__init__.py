"""The paths under which vLLM scripts import its engine."""
