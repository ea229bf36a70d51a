"""Code that runs inside an exported module. `rule_export.bundling` copies it there, with all that it uses."""
