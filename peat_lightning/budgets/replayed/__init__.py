"""The budget of any function: its tape is replayed with noise wherever it rounds."""
