"""`check_model`: which module did a change break?

`sides` holds the two models, `visits` sees and pairs their modules' calls, `parts` cuts one module's own work out,
and `check` judges each part that differs, and then the whole. `promises` and `port` need no changed copy.
"""
