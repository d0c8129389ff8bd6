"""The one training loop, and what it stands on: configs, run directories, checkpoints and hosts."""
