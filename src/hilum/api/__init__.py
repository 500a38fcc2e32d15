"""The public verbs, one per module and each written once for all tasks. The `hilum` package exports them."""
