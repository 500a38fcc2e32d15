"""The tasks. Each is a package whose parts are imported only when a command needs them."""
