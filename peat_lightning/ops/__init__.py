"""A call and its results, and one file for each op family, which says what the function is."""
