"""The heads that tasks other than language modelling put on a transformer."""
