"""Several sources as one: `concat`, `mix` and zips."""
