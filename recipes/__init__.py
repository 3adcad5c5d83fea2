"""Scripts to run and copy. They use only the public names."""
