"""Times each feature that a user waits for, through Python and through the command, beside a peer or a floor."""
