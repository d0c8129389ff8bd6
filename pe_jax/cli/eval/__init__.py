"""Evaluates trained runs. Each subcommand takes many at once, and gives a table, JSON and a plot."""

COMMANDS = {
    "length": "the loss on the same targets as the context grows",
}
