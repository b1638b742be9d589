"""One module per command. Each defines `run_command`, which defers slow imports until it is called."""
