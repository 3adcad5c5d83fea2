"""The three callbacks and `attach`, with one thin adapter each for Lightning, Hugging Face and a plain loop."""
