"""Token mixers: the parts of a layer through which one token reads others. `base.py` says what each must do."""
