"""Any nested structure as `{path: leaf}`, and any kind of leaf as a plain torch tensor."""
