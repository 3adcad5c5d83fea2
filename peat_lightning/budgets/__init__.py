"""The FP64 answer to a call, and each element's budget: derived for the built-in ops, replayed for the rest."""
