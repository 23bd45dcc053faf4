"""How each family of models writes tool calls. The registry finds every format in this folder."""
