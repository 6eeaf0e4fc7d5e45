"""Small modules that every layer may use. They import no torch, so that the command starts quickly."""
