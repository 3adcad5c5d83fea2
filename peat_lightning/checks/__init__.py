"""Each kind of check only makes cases. `verdict.decide` runs, judges and explains them."""
